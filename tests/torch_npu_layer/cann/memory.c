/* Device memory is host memory, with an owner and a limit. */
#include "stand_in.h"

typedef struct Block {
    char *start;
    size_t size;
    int card;
    struct Block *next;
} Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks;
static size_t used[MAX_CARDS];

static size_t card_size(void) { return (size_t)atoi(setting("STAND_IN_MEMORY_MB", "256")) << 20; }

static int owner(const char *address) {
    pthread_mutex_lock(&lock);
    Block *block = blocks;
    while (block && (address < block->start || address >= block->start + block->size))
        block = block->next;
    int card = block ? block->card : NO_CARD;
    pthread_mutex_unlock(&lock);
    return card;
}

aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy) {
    int device;
    TRY(current_device(&device));
    int card = card_of(device);
    pthread_mutex_lock(&lock);
    bool fits = used[card] + size <= card_size() && !posix_memalign(address, 512, size);
    if (fits) {
        used[card] += size;
        blocks = duplicate(&(Block){*address, size, card, blocks}, sizeof(Block));
    }
    pthread_mutex_unlock(&lock);
    return fits ? ACL_SUCCESS : ACL_ERROR_RT_MEMORY_ALLOCATION;
}

aclError aclrtMallocAlign32(void **address, size_t size, aclrtMemMallocPolicy policy) {
    return aclrtMalloc(address, size, policy);
}

aclError aclrtFree(void *address) {
    pthread_mutex_lock(&lock);
    Block **link = &blocks;
    while (*link && (*link)->start != address) link = &(*link)->next;
    Block *block = *link;
    if (block) {
        *link = block->next;
        used[block->card] -= block->size;
    }
    pthread_mutex_unlock(&lock);
    if (!block) return ACL_ERROR_RT_PARAM_INVALID;
    free(address);
    free(block);
    return ACL_SUCCESS;
}

aclError aclrtGetMemInfo(aclrtMemAttr kind, size_t *free_bytes, size_t *total_bytes) {
    int device;
    TRY(current_device(&device));
    *total_bytes = card_size();
    *free_bytes = card_size() - used[card_of(device)];
    return ACL_SUCCESS;
}

/* Pinning needs a context, which is why pinning can open one on the wrong card. */
aclError aclrtMallocHost(void **address, size_t size) {
    int device;
    TRY(current_device(&device));
    return posix_memalign(address, 512, size) ? ACL_ERROR_RT_MEMORY_ALLOCATION : ACL_SUCCESS;
}

aclError aclrtFreeHost(void *address) {
    free(address);
    return ACL_SUCCESS;
}

typedef struct {
    void *to;
    const void *from;
    size_t size;
} Copy;

static void run_copy(void *argument) {
    Copy *copy = argument;
    memmove(copy->to, copy->from, copy->size);
}

/* With no stream it copies at once, and waits for nothing, as aclrtMemcpy does. */
static aclError start_copy(Copy copy, size_t room, Stream *stream) {
    if (copy.size > room) return ACL_ERROR_RT_PARAM_INVALID;
    int from = owner(copy.from), to = owner(copy.to);
    if (from != NO_CARD && to != NO_CARD && from != to) {
        MAY_FAIL("peer-copy", from);
        MAY_FAIL("peer-copy", to);
    } else {
        MAY_FAIL("copy", to == NO_CARD ? from : to);
    }
    if (stream) return submit(stream, run_copy, &copy, sizeof copy);
    run_copy(&copy);
    return ACL_SUCCESS;
}

aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t size, aclrtMemcpyKind kind) {
    return start_copy((Copy){to, from, size}, room, NULL);
}

aclError aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size,
                          aclrtMemcpyKind kind, aclrtStream stream) {
    return start_copy((Copy){to, from, size}, room, stream);
}

aclError aclrtMemset(void *address, size_t room, int32_t value, size_t size) {
    if (size > room) return ACL_ERROR_RT_PARAM_INVALID;
    memset(address, value, size);
    return ACL_SUCCESS;
}

/* A prefetch is a hint, so all there is to do is to see that it stays on the card. */
aclError aclrtCmoAsync(void *start, size_t size, aclrtCmoType type, aclrtStream stream) {
    int card = stream_card(stream);
    MAY_FAIL("prefetch", card);
    bool inside = size && owner(start) == card && owner((char *)start + size - 1) == card;
    return inside ? ACL_SUCCESS : ACL_ERROR_RT_PARAM_INVALID;
}
