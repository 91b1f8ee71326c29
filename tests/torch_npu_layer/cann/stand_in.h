/* A stand-in for CANN's libraries, just enough to run the unmodified torch_npu wheel.
 *
 * The ACL headers come from the wheel, so the compiler checks our signatures against the ones
 * that torch_npu calls. Small handles are never freed: a process lives for one check.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "acl/acl.h"

/* Everything is one library under several names. Only CANN's own names are exported. */
#pragma GCC visibility push(hidden)

enum { MAX_CARDS = 16, NO_CARD = -1 };

#define TRY(call) \
    do { \
        aclError error_ = (call); \
        if (error_) return error_; \
    } while (0)

#define LEAST(a, b) ((a) < (b) ? (a) : (b))

/* host.c */

const char *setting(const char *name, const char *otherwise);
_Noreturn void give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *duplicate(const void *bytes, size_t size);

/* A number that threads and processes can sleep on. */
typedef _Atomic uint32_t Counter;
void sleep_until(Counter *counter, uint32_t least);
void raise_to(Counter *counter, uint32_t value);
void raise_by_one(Counter *counter);

/* Names a piece of shared memory to other processes, for as long as its maker lives. */
typedef struct {
    int pid, descriptor;
} SharedName;
void *share(size_t size, SharedName *name);
void *open_shared(size_t size, SharedName name);

/* device.c. A `device` is an index among the visible cards; a `card` is a physical number. */

int card_of(int device);
aclError current_device(int *device);

/* stream.c */

typedef struct Stream Stream;
int stream_card(const Stream *stream);
/* Runs `work` later, on the stream's own thread, with a copy of `argument`. */
aclError submit(Stream *stream, void (*work)(void *), const void *argument, size_t size);

/* faults.c */

/* What a call does under the fault at `point` on `card`: go on, or return `code` at once. */
typedef struct {
    bool returns;
    aclError code;
} Fault;
Fault fault_at(const char *point, int card);
/* How a synchronisation ends: `late-` and `stuck-` faults show only here. */
aclError synchronised(int card);

#define MAY_FAIL(point, card) \
    do { \
        Fault fault_ = fault_at(point, card); \
        if (fault_.returns) return fault_.code; \
    } while (0)

/* numbers.c */

/* Wide enough for every int64, so that one code path serves all dtypes exactly. */
typedef long double Number;
enum { BATCH = 256 };
size_t size_of(aclDataType type);
/* `step` is in elements. */
void load(Number *to, const void *from, aclDataType type, int64_t step, int64_t count);
void store(void *to, const Number *from, aclDataType type, int64_t step, int64_t count);

#pragma GCC visibility pop
