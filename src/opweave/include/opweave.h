/* Operators for opweave from a shared library, in C or C++. There is nothing to link against.
 *
 *     static const char *twice(opweave_call *call) { ... return NULL; }
 *
 *     OPWEAVE_LIBRARY(api) {
 *         api->add_operator("mylib::twice(Tensor x) -> Tensor", twice);
 *     }
 */
#ifndef OPWEAVE_H
#define OPWEAVE_H

#include <stddef.h>
#include <stdint.h>

/* Raised whenever a layout below changes. opweave refuses a library of another version. */
#define OPWEAVE_ABI_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    OPWEAVE_BOOL,
    OPWEAVE_UINT8, OPWEAVE_UINT16, OPWEAVE_UINT32, OPWEAVE_UINT64,
    OPWEAVE_INT8, OPWEAVE_INT16, OPWEAVE_INT32, OPWEAVE_INT64,
    OPWEAVE_FLOAT16, OPWEAVE_BFLOAT16, OPWEAVE_FLOAT32, OPWEAVE_FLOAT64,
    OPWEAVE_COMPLEX64, OPWEAVE_COMPLEX128
} opweave_dtype;

/* Element (i, j) is at ((T *)data)[i * strides[0] + j * strides[1]]. Write only to results and
 * to the arguments that the schema marks as written, as in `Tensor(a!) x`. */
typedef struct {
    void *data;
    int32_t dtype; /* an opweave_dtype */
    int32_t ndim;
    const int64_t *sizes;
    const int64_t *strides; /* in elements; they may be 0 */
    int64_t numel;
} opweave_tensor;

/* An argument or a result. Its type in the schema says which field holds it. */
typedef struct {
    opweave_tensor tensor;   /* Tensor */
    int64_t integer;         /* int, SymInt, bool, ScalarType; the length of integers or text */
    double real;             /* float */
    const int64_t *integers; /* int[], SymInt[] */
    const char *text;        /* str, in UTF-8 */
    int32_t is_none;         /* an optional argument that is None */
} opweave_value;

/* One call. Everything that it points to lasts until the kernel returns. */
typedef struct opweave_call {
    const opweave_value *arguments; /* in the schema's order, with defaults filled in */
    opweave_value *results;         /* set the numbers here, and `allocate` the tensors */
    /* Make result number `result` a contiguous tensor of zeros. If that fails it gives NULL: then
     * return at once. A result such as `Tensor(a!)` is an argument, and is not allocated. */
    opweave_tensor *(*allocate)(int32_t result, int32_t dtype, int32_t ndim, const int64_t *sizes);
} opweave_call;

/* Returns NULL, or a message that outlives the call and is raised as a RuntimeError. It runs
 * without the GIL, possibly on several threads at once, and must not throw. */
typedef const char *(*opweave_kernel)(opweave_call *call);

typedef struct {
    /* Define "namespace::name(arguments) -> results" with its CPU kernel. If any definition is
     * refused, loading fails and none of them remains. */
    void (*add_operator)(const char *schema, opweave_kernel kernel);
} opweave_api;

#define OPWEAVE_EXPORT __attribute__((visibility("default")))
OPWEAVE_EXPORT int32_t opweave_abi_version(void);
OPWEAVE_EXPORT void opweave_register(const opweave_api *api);

/* Starts the function that runs once, when the library is loaded. */
#define OPWEAVE_LIBRARY(api) \
    int32_t opweave_abi_version(void) { return OPWEAVE_ABI_VERSION; } \
    void opweave_register(const opweave_api *api)

#ifdef __cplusplus
}
#endif

#endif
