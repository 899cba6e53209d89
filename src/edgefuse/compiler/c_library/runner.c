/* Written by edgefuse. It runs one model through OpenCL 1.2; net.h says how to call it. */
#include "net.h"

#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#define KERNELS $kernel_count

/* ---- The model ---- */

$tables

static const struct {
    const char *name;
    size_t block[3];
} kernel_records[KERNELS + 1] = {
$kernels
};

static const char kernel_source[] =
    $source;

static const char *const messages[] = {
    $messages
};

static const char weights[] = ""
$weights;

/* ---- Sizes ---- */

$evaluator
/* ---- The device ---- */

struct net {
    cl_device_id device;
    cl_context context;
    cl_command_queue queue;
    cl_program program;
    cl_kernel kernels[KERNELS + 1];
    char device_name[256];
    int64_t registers[COUNT(first_values)];
};

static __thread char details[4096];

static int failed(const char *call, cl_int status) {
    const int is_memory = status == CL_MEM_OBJECT_ALLOCATION_FAILURE ||
                          status == CL_OUT_OF_HOST_MEMORY || status == CL_INVALID_BUFFER_SIZE;
    snprintf(details, sizeof details, "%s gave the status %d", call, (int)status);
    return is_memory ? NET_ERROR_MEMORY : NET_ERROR_DEVICE;
}

#define TRY(function, ...)                                                                         \
    do {                                                                                           \
        const cl_int outcome = function(__VA_ARGS__);                                              \
        if (outcome != CL_SUCCESS) return failed(#function, outcome);                              \
    } while (0)

#define MAKE(result, function, ...)                                                                \
    do {                                                                                           \
        cl_int outcome;                                                                            \
        result = function(__VA_ARGS__, &outcome);                                                  \
        if (outcome != CL_SUCCESS) return failed(#function, outcome);                              \
    } while (0)

static int find_device(cl_device_id *device) {
    static const cl_device_type kinds[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL};
    cl_platform_id platforms[32];
    cl_uint count = 0;
    if (clGetPlatformIDs(COUNT(platforms), platforms, &count) != CL_SUCCESS) count = 0;
    for (size_t kind = 0; kind < COUNT(kinds); kind++) {
        for (size_t n = 0; n < count && n < COUNT(platforms); n++) {
            if (clGetDeviceIDs(platforms[n], kinds[kind], 1, device, NULL) == CL_SUCCESS) return 0;
        }
    }
    snprintf(details, sizeof details, "OpenCL has no device. Is the GPU's driver installed?");
    return NET_ERROR_DEVICE;
}

/* A cache file is this, and then the driver's binary. Drivers trust a binary, so it is checked. */
struct cache_header {
    char mark[8];
    char key[1024];
    uint64_t bytes, checksum;
};
static const char cache_mark[8] = {'e', 'd', 'g', 'e', 'f', 'u', 's', 'e'};

static uint64_t checksum_of(const unsigned char *data, size_t bytes) {
    uint64_t sum = UINT64_C(0xcbf29ce484222325);
    for (size_t n = 0; n < bytes; n++) sum = (sum ^ data[n]) * UINT64_C(0x100000001b3);
    return sum;
}

/* Makes the program from the file, if it can. Returns whether the file may be written: it may
 * unless it holds something other than a cache. */
static int read_cache(net_t *self, const char *path, const char *key, const char *options) {
    struct cache_header header;
    FILE *file = fopen(path, "rb");
    if (!file) return 1;
    const size_t found = fread(&header, 1, sizeof header, file);
    const int is_cache = !memcmp(header.mark, cache_mark, smaller(found, sizeof cache_mark));
    if (found == sizeof header && is_cache && !memcmp(header.key, key, sizeof header.key) &&
        header.bytes < (uint64_t)1 << 30) {
        const size_t bytes = (size_t)header.bytes;
        unsigned char *binary = (unsigned char *)malloc(bytes);
        if (binary && fread(binary, 1, bytes, file) == bytes &&
            checksum_of(binary, bytes) == header.checksum) {
            const unsigned char *binaries[] = {binary};
            self->program = clCreateProgramWithBinary(self->context, 1, &self->device, &bytes,
                                                      binaries, NULL, NULL);
        }
        free(binary);
    }
    fclose(file);
    if (self->program && clBuildProgram(self->program, 1, &self->device, options, NULL, NULL)) {
        clReleaseProgram(self->program);
        self->program = NULL;
    }
    return is_cache;
}

/* A failure costs only time, at the next start. */
static void write_cache(const net_t *self, const char *path, struct cache_header *header) {
    size_t bytes = 0;
    clGetProgramInfo(self->program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL);
    unsigned char *binary = bytes ? (unsigned char *)malloc(bytes) : NULL;
    FILE *file = NULL;
    if (binary &&
        !clGetProgramInfo(self->program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL)) {
        file = fopen(path, "wb");
    }
    if (file) {
        memcpy(header->mark, cache_mark, sizeof cache_mark);
        header->bytes = bytes;
        header->checksum = checksum_of(binary, bytes);
        if (fwrite(header, sizeof *header, 1, file)) fwrite(binary, 1, bytes, file);
        fclose(file);
    }
    free(binary);
}

static int build_source(net_t *self, const char *options) {
    const char *sources[] = {kernel_source};
    size_t bytes = 0;
    MAKE(self->program, clCreateProgramWithSource, self->context, 1, sources, NULL);
    const cl_int status = clBuildProgram(self->program, 1, &self->device, options, NULL, NULL);
    if (status == CL_SUCCESS) return 0;
    const int code = failed("clBuildProgram", status);
    clGetProgramBuildInfo(self->program, self->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *text = (char *)calloc(bytes + 1, 1);
    if (text && !clGetProgramBuildInfo(self->program, self->device, CL_PROGRAM_BUILD_LOG, bytes,
                                       text, NULL)) {
        const size_t used = strlen(details);
        snprintf(details + used, sizeof details - used, ":\n%.4000s", text);
    }
    free(text);
    return code;
}

static int build_program(net_t *self, const char *cache_file) {
    struct cache_header header;
    char version[256] = "", driver[256] = "";
    cl_device_fp_config floats;
    TRY(clGetDeviceInfo, self->device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
    const int rounds = (floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
    const char *options = rounds ? "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt"
                                 : "-cl-std=CL1.2 -w";
    if (rounds < $rounds_division) {
        snprintf(details, sizeof details, "the kernels need exact division, and %s lacks it",
                 self->device_name);
        return NET_ERROR_DEVICE;
    }
    clGetDeviceInfo(self->device, CL_DEVICE_VERSION, sizeof version - 1, version, NULL);
    clGetDeviceInfo(self->device, CL_DRIVER_VERSION, sizeof driver - 1, driver, NULL);
    memset(&header, 0, sizeof header);
    snprintf(header.key, sizeof header.key, "$digest\n%s\n%s\n%s",
             self->device_name, version, driver);
    const int may_write = cache_file && read_cache(self, cache_file, header.key, options);
    if (self->program) return 0;
    const int code = build_source(self, options);
    if (!code && may_write) write_cache(self, cache_file, &header);
    return code;
}

static int open_device(net_t *self, const char *cache_file) {
    int code = self->device ? 0 : find_device(&self->device);
    if (code) return code;
    TRY(clGetDeviceInfo, self->device, CL_DEVICE_NAME, sizeof self->device_name - 1,
        self->device_name, NULL);
    MAKE(self->context, clCreateContext, NULL, 1, &self->device, NULL, NULL);
    MAKE(self->queue, clCreateCommandQueue, self->context, self->device, 0);
    if (KERNELS && (code = build_program(self, cache_file))) return code;
    for (int n = 0; n < KERNELS; n++) {
        const size_t *block = kernel_records[n].block;
        size_t allowed;
        MAKE(self->kernels[n], clCreateKernel, self->program, kernel_records[n].name);
        TRY(clGetKernelWorkGroupInfo, self->kernels[n], self->device, CL_KERNEL_WORK_GROUP_SIZE,
            sizeof allowed, &allowed, NULL);
        if (allowed < block[0] * block[1] * block[2]) {
            snprintf(details, sizeof details, "%s needs %zu work-items, and %s allows it %zu",
                     kernel_records[n].name, block[0] * block[1] * block[2], self->device_name,
                     allowed);
            return NET_ERROR_DEVICE;
        }
    }
    return 0;
}

/* ---- The script: what is done around the kernels, in instructions of five words ---- */

enum {
    $operations
};

static void *pointer_of(int64_t word) { return (void *)(uintptr_t)word; }
static cl_mem memory_of(int64_t word) { return (cl_mem)pointer_of(word); }
static int64_t word_of(const void *pointer) { return (int64_t)(uintptr_t)pointer; }

static int fill(net_t *self, cl_mem memory, int64_t value, int64_t bytes) {
    const unsigned char byte = (unsigned char)value;
    if (!bytes) return 0;
    TRY(clEnqueueFillBuffer, self->queue, memory, &byte, 1, 0, (size_t)bytes, 0, NULL, NULL);
    return 0;
}

static int copy(net_t *self, cl_mem to, cl_mem from, int64_t bytes) {
    if (bytes) TRY(clEnqueueCopyBuffer, self->queue, from, to, 0, 0, (size_t)bytes, 0, NULL, NULL);
    return 0;
}

/* A block is a buffer and its length. Filling a new one makes the driver allocate it now. */
static int reserve(net_t *self, int64_t *block, int64_t bytes, int64_t keep) {
    cl_mem memory;
    if (block[0] && bytes <= block[1]) return 0;
    if ((uint64_t)bytes > ($offset_type)-1 || (int64_t)(size_t)bytes != bytes) {
        return failed("clCreateBuffer", CL_INVALID_BUFFER_SIZE);
    }
    MAKE(memory, clCreateBuffer, self->context, CL_MEM_READ_WRITE, (size_t)larger(bytes, 1), NULL);
    int code = fill(self, memory, 0, bytes);
    if (!code) code = copy(self, memory, memory_of(block[0]), keep * block[1]);
    if (code || block[0]) clReleaseMemObject(code ? memory : memory_of(block[0]));
    if (code) return code;
    block[0] = word_of(memory);
    block[1] = bytes;
    return 0;
}

/* `words` are the registers of the grid, and then of each buffer and its offset. */
static int launch(net_t *self, int64_t number, const int64_t *words, int64_t count) {
    const size_t *block = kernel_records[number].block;
    size_t items[3];
    cl_uint position = 0;
    for (int axis = 0; axis < 3; axis++) {
        items[axis] = (size_t)self->registers[words[axis]] * block[axis];
        if (!items[axis]) return 0;
    }
    for (words += 3; count--; words += 2) {
        const cl_mem memory = memory_of(self->registers[words[0]]);
        const $offset_type offset = ($offset_type)self->registers[words[1]];
        TRY(clSetKernelArg, self->kernels[number], position++, sizeof memory, &memory);
        TRY(clSetKernelArg, self->kernels[number], position++, sizeof offset, &offset);
    }
    TRY(clEnqueueNDRangeKernel, self->queue, self->kernels[number], 3, NULL, items, block, 0, NULL,
        NULL);
    return 0;
}

static int queue_instructions(net_t *self, int64_t at) {
    int64_t *const r = self->registers;
    int code = 0;
    while (!code) {
        const int64_t *words = instructions + 5 * at++;
        const int64_t a = words[1], b = words[2], c = words[3], d = words[4];
        switch (words[0]) {
        case DO_STOP_UNLESS:
            if (!r[a]) return (int)r[b];
            break;
        case DO_JUMP_UNLESS:
            if (!r[a]) at = b;
            break;
        case DO_UPLOAD:
            if (!r[d]) break;
            TRY(clEnqueueWriteBuffer, self->queue, memory_of(r[a]), CL_FALSE, (size_t)r[b],
                (size_t)r[d], pointer_of(r[c]), 0, NULL, NULL);
            break;
        case DO_DOWNLOAD:
            if (!r[d]) break;
            TRY(clEnqueueReadBuffer, self->queue, memory_of(r[a]), CL_FALSE, (size_t)r[b],
                (size_t)r[d], pointer_of(r[c]), 0, NULL, NULL);
            break;
        case DO_EVALUATE: evaluate(formulas, r, a, b); break;
        case DO_SET: r[a] = r[b] + r[c]; break;
        case DO_RESERVE: code = reserve(self, r + a, r[b], c); break;
        case DO_FILL: code = fill(self, memory_of(r[a]), b, r[c]); break;
        case DO_LAUNCH: code = launch(self, a, operands + b, c); break;
        case DO_COPY: code = copy(self, memory_of(r[a]), memory_of(r[b]), r[c]); break;
        default: TRY(clFinish, self->queue);
        }
    }
    return code;
}

/* It waits after a failure too, because queued copies still use the caller's memory. */
static int perform(net_t *self, int64_t first) {
    const int code = queue_instructions(self, first);
    const cl_int status = clFinish(self->queue);
    return code || status == CL_SUCCESS ? code : failed("clFinish", status);
}

/* ---- The API ---- */

int net_create_on(net_t **instance, struct _cl_device_id *device, const char *cache_file) {
    if (!instance) return NET_ERROR_ARGUMENT;
    net_t *self = *instance = (net_t *)calloc(1, sizeof *self);
    if (!self) return failed("calloc", CL_OUT_OF_HOST_MEMORY);
    memcpy(self->registers, first_values, sizeof first_values);
    self->registers[$own_address] = word_of(self->registers);
    self->registers[$weights_address] = word_of(weights);
    self->device = device;
    int code = open_device(self, cache_file);
    if (!code) code = perform(self, $create);
    if (code) {
        net_destroy(self);
        *instance = NULL;
    }
    return code;
}

int net_create(net_t **instance, int threads) {
    if (instance) *instance = NULL;
    return threads < 0 ? NET_ERROR_ARGUMENT : net_create_on(instance, NULL, NULL);
}

void net_destroy(net_t *self) {
    if (!self) return;
    for (const int64_t *block = blocks; *block; block++) {
        if (self->registers[*block]) clReleaseMemObject(memory_of(self->registers[*block]));
    }
    for (int n = 0; n < KERNELS && self->kernels[n]; n++) clReleaseKernel(self->kernels[n]);
    if (self->program) clReleaseProgram(self->program);
    if (self->queue) clReleaseCommandQueue(self->queue);
    if (self->context) clReleaseContext(self->context);
    free(self);
}

int net_run(net_t *self, const void *const *inputs, void *const *outputs) {
    if (!self) return NET_ERROR_ARGUMENT;
    int64_t *pointer = self->registers + $pointers;
    for (int n = 0; n < NET_INPUTS; n++) *pointer++ = inputs ? word_of(inputs[n]) : 0;
    for (int n = 0; n < NET_OUTPUTS; n++) *pointer++ = outputs ? word_of(outputs[n]) : 0;
    return perform(self, $run);
}

int net_resize(net_t *self, const int64_t *const *shapes, int64_t limit) {
    if (!self) return NET_ERROR_ARGUMENT;
    self->registers[$limit] = limit;
    for (int n = 0; shapes && n < NET_INPUTS; n++) {
        for (int axis = 0; shapes[n] && axis < net_inputs[n].rank; axis++) {
            self->registers[input_starts[n] + axis] = shapes[n][axis];
        }
    }
    return perform(self, $resize);
}

int net_reset(net_t *self) { return self ? perform(self, $reset) : NET_ERROR_ARGUMENT; }

static int is_output(const net_t *self, int n) { return self && n >= 0 && n < NET_OUTPUTS; }

size_t net_output_bytes(const net_t *self, int output) {
    return is_output(self, output) ? (size_t)self->registers[$output_bytes + output] : 0;
}

const int64_t *net_output_shape(const net_t *self, int output) {
    return is_output(self, output) ? self->registers + output_starts[output] : NULL;
}

size_t net_arena_bytes(const net_t *self) {
    return self ? (size_t)self->registers[$arena_bytes] : 0;
}

const char *net_device_name(const net_t *self) { return self ? self->device_name : ""; }

const char *net_error(int code) {
    return messages[(size_t)code < COUNT(messages) ? (size_t)code : COUNT(messages) - 1];
}

const char *net_error_details(void) { return details; }
