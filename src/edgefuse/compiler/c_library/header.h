/* Written by edgefuse. The model's kernels are for $target.
 *
 *     net_t *instance;
 *     int code = net_create(&instance, 0);
 *     if (!code) code = net_run(instance, inputs, outputs);
 *     if (code) fprintf(stderr, "%s\n", net_error(code));
 *     net_destroy(instance);
 *
 * $linking
 * A program may have any number of instances. Each serves one thread at a time.
 */
#ifndef NET_EDGEFUSE_H
#define NET_EDGEFUSE_H

#include <stddef.h>
#include <stdint.h>

#define NET_INPUTS $inputs
#define NET_OUTPUTS $outputs
/* 1 if net_resize must be called before the first run. */
#define NET_NEEDS_RESIZE $needs_resize
/* The memory that a run works in, apart from weights, state, inputs and outputs. It is 0 if that
 * depends on net_resize; net_arena_bytes then gives it. */
#define NET_ARENA_BYTES $arena_bytes
/* The weights, as packed for the kernels. */
#define NET_WEIGHT_BYTES $weight_bytes
/* The most threads that the kernels can use. */
#define NET_MAX_THREADS $threads

/* Each function that returns an int returns NET_OK, or a code that net_error explains. */
enum {
    NET_OK = 0,
$failures
};

/* An element of under 8 bits takes a byte. */
typedef enum net_type {
    $types
} net_type_t;

/* An input or an output. Its elements are dense, in row-major order. */
typedef struct net_tensor {
    const char *name; /* in UTF-8 */
    net_type_t type;
    int rank;
    const int64_t *shape; /* -1 for an axis that is dynamic */
    size_t bytes;         /* 0 if an axis is dynamic */
    /* real = scale * (integer - zero_point). There are no scales if the tensor is not quantized,
     * one for the whole tensor, or one for each position along quantized_axis. */
    int scale_count;
    const float *scales;
    const int64_t *zero_points;
    int quantized_axis; /* -1 if there is none */
} net_tensor_t;

$arrays
/* In the file's order. After the last comes one whose name is NULL. */
static const net_tensor_t net_inputs[NET_INPUTS + 1] = {
$input_records
};
static const net_tensor_t net_outputs[NET_OUTPUTS + 1] = {
$output_records
};

#ifdef __cplusplus
extern "C" {
#endif

typedef struct net net_t;

/* Makes an instance, with its memory and its threads. After a failure, *instance is NULL.
 * `threads` counts the caller's own. 0 asks for one for each core that this process may use, and
 * more than NET_MAX_THREADS are never started. */
int net_create(net_t **instance, int threads);
$device_functions
/* Runs the model. There is a pointer for each input and each output, aligned as malloc does. An
 * output has room for net_output_bytes, and overlaps no other and no input. A run allocates
 * nothing. If it fails, the outputs are undefined, and the model's state is as it was. */
int net_run(net_t *instance, const void *const *inputs, void *const *outputs);

/* Gives the shapes of the inputs for the next runs, and allocates if they need more memory than
 * the instance has. `shapes` has a pointer for each input, to as many extents as its rank. Where a
 * pointer is NULL, or `shapes` itself, the extents stay as they were.
 *
 * `limit` is the most that a size may reach which the shapes do not give: a count that the model
 * finds in its data, or the length of state that grows. With 0, the model's own bounds hold.
 *
 * The state is kept. After a failure, no run is possible until another call succeeds. */
int net_resize(net_t *instance, const int64_t *const *shapes, int64_t limit);

/* The room that an output needs, at the present shapes and limit. 0 if there is no such output. */
size_t net_output_bytes(const net_t *instance, int output);

/* The extents of an output in the last run that succeeded or, if net_resize was called since, the
 * largest that they can be. NULL if there is no such output. The instance owns them. */
const int64_t *net_output_shape(const net_t *instance, int output);

/* The size of the instance's arena. */
size_t net_arena_bytes(const net_t *instance);

/* Puts the model's state back as it was before the first run. */
int net_reset(net_t *instance);

/* Ends the instance's threads, and frees its memory. NULL is allowed. */
void net_destroy(net_t *instance);

/* What a code means, as text in UTF-8 that is never freed. */
const char *net_error(int code);

#ifdef __cplusplus
}
#endif

#endif
