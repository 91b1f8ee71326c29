/* Reading and writing elements of any dtype. */
#include "stand_in.h"

size_t size_of(aclDataType type) {
    switch (type) {
    case ACL_BOOL: case ACL_INT8: case ACL_UINT8: return 1;
    case ACL_INT16: case ACL_FLOAT16: case ACL_BF16: return 2;
    case ACL_INT32: case ACL_FLOAT: return 4;
    case ACL_INT64: case ACL_DOUBLE: return 8;
    default: give_up("dtype %d is not implemented", type);
    }
}

/* bf16 is the upper half of a float. */
typedef union {
    float value;
    uint32_t bits;
} Float;

static float from_bf16(uint16_t bits) { return (Float){.bits = (uint32_t)bits << 16}.value; }

static uint16_t to_bf16(float value) {
    uint32_t bits = (Float){.value = value}.bits;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; /* Ties go to the even neighbour. */
}

#define LOAD(Type, convert) \
    for (int64_t i = 0; i < count; i++) to[i] = convert(((const Type *)from)[i * step]); \
    return

void load(Number *to, const void *from, aclDataType type, int64_t step, int64_t count) {
    switch (type) {
    case ACL_BOOL: case ACL_UINT8: LOAD(uint8_t, );
    case ACL_INT8: LOAD(int8_t, );
    case ACL_INT16: LOAD(int16_t, );
    case ACL_INT32: LOAD(int32_t, );
    case ACL_INT64: LOAD(int64_t, );
    case ACL_FLOAT16: LOAD(_Float16, (float));
    case ACL_BF16: LOAD(uint16_t, from_bf16);
    case ACL_FLOAT: LOAD(float, );
    case ACL_DOUBLE: LOAD(double, );
    default: give_up("dtype %d is not implemented", type);
    }
}

#define STORE(Type, convert) \
    for (int64_t i = 0; i < count; i++) ((Type *)to)[i * step] = convert(from[i]); \
    return

/* Integers pass through int64 so that they wrap round, as they do on a card. */
void store(void *to, const Number *from, aclDataType type, int64_t step, int64_t count) {
    switch (type) {
    case ACL_BOOL: STORE(bool, );
    case ACL_INT8: case ACL_UINT8: STORE(uint8_t, (int64_t));
    case ACL_INT16: STORE(uint16_t, (int64_t));
    case ACL_INT32: STORE(uint32_t, (int64_t));
    case ACL_INT64: STORE(int64_t, );
    case ACL_FLOAT16: STORE(_Float16, (float));
    case ACL_BF16: STORE(uint16_t, to_bf16);
    case ACL_FLOAT: STORE(float, );
    case ACL_DOUBLE: STORE(double, );
    default: give_up("dtype %d is not implemented", type);
    }
}
