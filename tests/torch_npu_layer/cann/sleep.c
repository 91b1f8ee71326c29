/* The operator behind torch.npu._sleep. Only the newest CANN has it, and torch_npu finds that out
 * by looking for the symbol, so the Makefile builds the library with and without this file.
 */
#include "tensor.h"

#include <time.h>

enum { CYCLES_PER_SECOND = 1000 * 1000 * 1000 };

static void hold(Operation *operation) {
    int64_t cycles = operation->p;
    struct timespec left = {cycles / CYCLES_PER_SECOND, cycles % CYCLES_PER_SECOND};
    while (nanosleep(&left, &left)) {}
}

OPERATOR(Sleep, (Integers *cycles), hold, .p = cycles->values[0])
