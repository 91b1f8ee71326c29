/* The handles that aclnn operators take, and strided access to their elements. */
#include "tensor.h"

Tensor *aclCreateTensor(const int64_t *shape, uint64_t dimensions, aclDataType type,
                        const int64_t *strides, int64_t offset, aclFormat format,
                        const int64_t *storage_shape, uint64_t storage_dimensions, char *storage) {
    if (dimensions > MAX_DIMENSIONS) give_up("a tensor has too many dimensions");
    Tensor tensor = {.data = storage + offset * size_of(type), .type = type, .dimensions = dimensions};
    for (uint64_t i = 0; i < dimensions; i++) {
        tensor.shape[i] = shape[i];
        tensor.strides[i] = strides[i];
    }
    return duplicate(&tensor, sizeof tensor);
}

Tensor *aclCreateScalar(const void *value, aclDataType type) {
    Tensor scalar = {.type = type};
    memcpy(&scalar.held, value, size_of(type));
    return duplicate(&scalar, sizeof scalar);
}

Integers *aclCreateIntArray(const int64_t *values, uint64_t count) {
    if (count > MAX_DIMENSIONS) give_up("a list of integers is too long");
    Integers integers = {.count = count};
    for (uint64_t i = 0; i < count; i++) integers.values[i] = values[i];
    return duplicate(&integers, sizeof integers);
}

aclError aclDestroyTensor(Tensor *tensor) { return free(tensor), ACL_SUCCESS; }
aclError aclDestroyScalar(Tensor *scalar) { return free(scalar), ACL_SUCCESS; }
aclError aclDestroyIntArray(Integers *integers) { return free(integers), ACL_SUCCESS; }

int64_t element_count(const Tensor *tensor) {
    int64_t count = 1;
    for (int i = 0; i < tensor->dimensions; i++) count *= tensor->shape[i];
    return count;
}

bool is_contiguous(const Tensor *tensor) {
    int64_t expected = 1;
    for (int i = tensor->dimensions - 1; i >= 0; expected *= tensor->shape[i--])
        if (tensor->shape[i] != 1 && tensor->strides[i] != expected) return false;
    return true;
}

Tensor broadcast(Tensor tensor, const Tensor *like) {
    Tensor wide = tensor;
    wide.dimensions = like->dimensions;
    for (int i = 0, own = tensor.dimensions - like->dimensions; i < like->dimensions; i++, own++) {
        wide.shape[i] = like->shape[i];
        wide.strides[i] = own >= 0 && tensor.shape[own] != 1 ? tensor.strides[own] : 0;
    }
    return wide;
}

/* Evenly spaced elements: at most `count` of them, from position `first` to the end of its row. */
typedef struct {
    char *start;
    int64_t step, count;
} Run;

static Run run_at(const Tensor *tensor, int64_t first, int64_t count) {
    if (!tensor->data) return (Run){(char *)&tensor->held, 0, count};
    if (is_contiguous(tensor)) return (Run){tensor->data + first * size_of(tensor->type), 1, count};
    int last = tensor->dimensions - 1;
    int64_t offset = 0, rest = first;
    for (int i = last; i >= 0; rest /= tensor->shape[i--])
        offset += rest % tensor->shape[i] * tensor->strides[i];
    return (Run){tensor->data + offset * size_of(tensor->type), tensor->strides[last],
                 LEAST(count, tensor->shape[last] - first % tensor->shape[last])};
}

void read_elements(Number *to, const Tensor *tensor, int64_t first, int64_t count) {
    for (int64_t done = 0; done < count;) {
        Run run = run_at(tensor, first + done, count - done);
        load(to + done, run.start, tensor->type, run.step, run.count);
        done += run.count;
    }
}

void write_elements(const Tensor *tensor, const Number *from, int64_t first, int64_t count) {
    for (int64_t done = 0; done < count;) {
        Run run = run_at(tensor, first + done, count - done);
        store(run.start, from + done, tensor->type, run.step, run.count);
        done += run.count;
    }
}

Number value_of(const Tensor *scalar) {
    Number value;
    read_elements(&value, scalar, 0, 1);
    return value;
}

static void run_operation(void *operation) { ((Operation *)operation)->run(operation); }

aclError launch(Operation *described, aclrtStream stream) {
    Operation operation = *described;
    free(described);
    MAY_FAIL("operator", stream_card(stream));
    return submit(stream, run_operation, &operation, sizeof operation);
}
