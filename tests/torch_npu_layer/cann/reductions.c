/* The aclnn operators whose result is smaller than their input. */
#include "tensor.h"

#include <math.h>

static Number element(const Tensor *tensor, int64_t position) {
    Number value;
    read_elements(&value, tensor, position, 1);
    return value;
}

/* Defines a function that folds each group of consecutive elements of `a` into one of `out`. */
#define FOLD(name, initial, formula) \
    static void name(Operation *operation) { \
        int64_t groups = element_count(&operation->out); \
        for (int64_t group = 0; group < groups; group++) { \
            int64_t size = element_count(&operation->a) / groups; \
            Number total = initial, a[BATCH]; \
            for (int64_t first = 0; first < size; first += BATCH) { \
                int64_t count = LEAST(BATCH, size - first); \
                read_elements(a, &operation->a, group * size + first, count); \
                for (int64_t i = 0; i < count; i++) total = formula; \
            } \
            write_elements(&operation->out, &total, group, 1); \
        } \
    }

FOLD(sum, 0, total + a[i])
FOLD(smallest, INFINITY, fminl(total, a[i]))
FOLD(largest, -INFINITY, fmaxl(total, a[i]))
FOLD(any, false, total || a[i])
FOLD(all, true, total && a[i])

/* The same tensor with the dimensions in `reduced` moved last. An empty list means all of them. */
static Tensor grouped(const Tensor *tensor, const Integers *reduced) {
    bool moves[MAX_DIMENSIONS] = {0};
    for (uint64_t i = 0; tensor->dimensions && i < reduced->count; i++)
        moves[(reduced->values[i] + tensor->dimensions) % tensor->dimensions] = true;
    Tensor result = *tensor;
    for (int moved = 0, next = 0; moved <= 1; moved++)
        for (int i = 0; i < tensor->dimensions; i++)
            if (moves[i] == moved) {
                result.shape[next] = tensor->shape[i];
                result.strides[next++] = tensor->strides[i];
            }
    return result;
}

OPERATOR(Min, (Tensor *a, Tensor *out), smallest, *out, *a)
OPERATOR(Max, (Tensor *a, Tensor *out), largest, *out, *a)
OPERATOR(Any, (Tensor *a, Integers *over, bool keep, Tensor *out), any, *out, grouped(a, over))
OPERATOR(All, (Tensor *a, Integers *over, bool keep, Tensor *out), all, *out, grouped(a, over))
OPERATOR(ReduceSum, (Tensor *a, Integers *over, bool keep, aclDataType type, Tensor *out), sum,
         *out, grouped(a, over))

/* Printing a tensor selects its finite elements. The size of the result depends on the data, so
 * torch_npu waits for the stream and then asks the handle of `out` for its shape. */
static void select_masked(Operation *operation) {
    Tensor mask = broadcast(operation->b, &operation->a);
    int64_t kept = 0;
    for (int64_t position = 0; position < element_count(&mask); position++) {
        Number value = element(&operation->a, position);
        if (element(&mask, position)) write_elements(&operation->out, &value, kept++, 1);
    }
    operation->resized->shape[0] = kept;
}

OPERATOR(MaskedSelect, (Tensor *a, Tensor *mask, Tensor *out), select_masked, *out, *a, *mask,
         .resized = out)

/* The caller releases the shape with delete[], which ends in free. */
aclError aclGetViewShape(const Tensor *tensor, int64_t **shape, uint64_t *dimensions) {
    *shape = duplicate(tensor->shape, sizeof tensor->shape);
    *dimensions = tensor->dimensions;
    return ACL_SUCCESS;
}
