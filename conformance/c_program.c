/* Serves an exported library named `net` over its standard streams, for c_program.py.
 *
 * It is linked with --wrap for the allocators, and fails if the library calls one in a run. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

enum { RESIZE, RUN, RESET };

static int allocations;

#define COUNTED(name, parameters, arguments)                                                       \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters {                                                               \
        allocations++;                                                                             \
        return __real_##name arguments;                                                            \
    }
COUNTED(malloc, (size_t a), (a))
COUNTED(calloc, (size_t a, size_t b), (a, b))
COUNTED(aligned_alloc, (size_t a, size_t b), (a, b))
#ifdef WITH_OPENCL
COUNTED(clCreateBuffer, (void *a, uint64_t b, size_t c, void *d, int *e), (a, b, c, d, e))
#endif

static void *received(size_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) exit(3);
    return data;
}

static int64_t number(void) {
    int64_t n;
    return fread(&n, sizeof n, 1, stdin) ? n : -1;
}

static void send(const void *data, size_t bytes) {
    const int64_t length = (int64_t)bytes;
    fwrite(&length, sizeof length, 1, stdout);
    fwrite(data, 1, bytes, stdout);
    fflush(stdout);
}

static int answer(int code) {
    send(&code, sizeof code);
    send(net_error(code), strlen(net_error(code)));
    return code;
}

static void resize(net_t *net) {
    int64_t *shapes[NET_INPUTS + 1];
    const int64_t limit = number();
    for (int n = 0; n < NET_INPUTS; n++) shapes[n] = received(8 * (size_t)net_inputs[n].rank);
    answer(net_resize(net, (const int64_t *const *)shapes, limit));
    for (int n = 0; n < NET_INPUTS; n++) free(shapes[n]);
}

static void run(net_t *net) {
    void *inputs[NET_INPUTS + 1], *outputs[NET_OUTPUTS + 1];
    size_t lengths[NET_OUTPUTS + 1];
    for (int n = 0; n < NET_INPUTS; n++) inputs[n] = received((size_t)number());
    for (int n = 0; n < NET_OUTPUTS; n++) {
        lengths[n] = (size_t)number();
        outputs[n] = malloc(net_output_bytes(net, n));
    }
    const int before = allocations, code = net_run(net, (const void *const *)inputs, outputs);
    if (allocations != before) exit(4);
    answer(code);
    for (int n = 0; n < NET_OUTPUTS && !code; n++) {
        const int64_t *shape = net_output_shape(net, n);
        for (int axis = 0; axis < net_outputs[n].rank; axis++) lengths[n] *= (size_t)shape[axis];
        if (lengths[n] > net_output_bytes(net, n)) exit(5);
        send(shape, 8 * (size_t)net_outputs[n].rank);
        send(outputs[n], lengths[n]);
    }
    for (int n = 0; n < NET_INPUTS; n++) free(inputs[n]);
    for (int n = 0; n < NET_OUTPUTS; n++) free(outputs[n]);
}

int main(void) {
    net_t *net;
    if (answer(net_create(&net, (int)number()))) return net != NULL;
    for (int64_t command; (command = number()) >= 0;) {
        if (command == RESIZE) resize(net);
        if (command == RUN) run(net);
        if (command == RESET) answer(net_reset(net));
    }
    net_destroy(net);
    return 0;
}
