/* What the aclnn operators share. */
#pragma once
#include "stand_in.h"

#pragma GCC visibility push(hidden)

enum { MAX_DIMENSIONS = 8 };

/* A scalar is a tensor with no dimensions, whose element is `held` in the struct itself. */
typedef struct {
    char *data;
    aclDataType type;
    int dimensions;
    int64_t shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
    int64_t held;
} Tensor;

typedef struct {
    uint64_t count;
    int64_t values[MAX_DIMENSIONS];
} Integers;

/* One call of an operator. It holds copies, since torch_npu destroys its handles before it runs. */
typedef struct Operation Operation;
struct Operation {
    void (*run)(Operation *);
    Tensor out, a, b, c;
    Number p, q;
    uint64_t seed;
    Tensor *resized;
};

int64_t element_count(const Tensor *tensor);
Number value_of(const Tensor *scalar);
/* The same elements, repeated to fill the shape of `like`. */
Tensor broadcast(Tensor tensor, const Tensor *like);
/* `count` elements from position `first` on, in row-major order whatever the strides. */
void read_elements(Number *to, const Tensor *tensor, int64_t first, int64_t count);
void write_elements(const Tensor *tensor, const Number *from, int64_t first, int64_t count);
bool is_contiguous(const Tensor *tensor);
aclError launch(Operation *operation, aclrtStream stream);

#pragma GCC visibility pop

#define PARAMETERS(...) __VA_ARGS__

/* aclnn splits an operator into two calls: the first describes the work and the second queues it.
 * After the parameters come the fields of its Operation. */
#define OPERATOR(name, parameters, ...) \
    aclError aclnn##name##GetWorkspaceSize(PARAMETERS parameters, uint64_t *workspace, \
                                           Operation **operation) { \
        *workspace = 0; \
        *operation = duplicate(&(Operation){__VA_ARGS__}, sizeof(Operation)); \
        return ACL_SUCCESS; \
    } \
    aclError aclnn##name(void *workspace, uint64_t size, Operation *operation, aclrtStream stream) { \
        return launch(operation, stream); \
    }
