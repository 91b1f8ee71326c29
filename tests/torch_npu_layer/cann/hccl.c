/* HCCL over shared memory. Every collective is a set of sends and receives.
 *
 * The wheel's HCCL header is C++, so these signatures alone are not checked by the compiler.
 */
#include "stand_in.h"

enum { MAX_RANKS = 32, MAILBOX_BYTES = 256 << 10 };
enum { HCCL_SUCCESS = 0, HCCL_E_PARA = 1, HCCL_E_TCP_CONNECT = 11 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM };
enum { SEND, RECEIVE };

typedef struct {
    atomic_bool full;
    char bytes[MAILBOX_BYTES];
} Mailbox;

typedef struct {
    Counter joined;
    Counter doorbells[MAX_RANKS];
    Mailbox mailboxes[MAX_RANKS][MAX_RANKS]; /* From, to. Untouched pages cost nothing. */
} Network;

typedef struct {
    Network *network;
    int rank, size;
} Communicator;

typedef struct {
    int direction, peer;
    char *bytes;
    size_t left;
    bool posted;
} Transfer;

typedef struct {
    Communicator *group;
    int count;
    Transfer transfers[2 * MAX_RANKS];
} Exchange;

static aclDataType acl_type(int hccl_type) {
    switch (hccl_type) {
    case 0: return ACL_INT8;
    case 1: return ACL_INT16;
    case 2: return ACL_INT32;
    case 3: return ACL_FLOAT16;
    case 4: return ACL_FLOAT;
    case 5: return ACL_INT64;
    case 7: return ACL_UINT8;
    case 10: return ACL_DOUBLE;
    case 11: return ACL_BF16;
    default: give_up("HCCL dtype %d is not implemented", hccl_type);
    }
}

static size_t bytes_in(uint64_t count, int hccl_type) { return count * size_of(acl_type(hccl_type)); }

static void add(Exchange *exchange, int direction, int peer, const void *bytes, size_t size) {
    if (exchange->count == 2 * MAX_RANKS) give_up("too many transfers in one batch");
    exchange->transfers[exchange->count++] = (Transfer){direction, peer, (char *)bytes, size, false};
}

/* Moves one piece, if it can. A send ends only once it has been received, so two ranks that both
 * send first wait for ever, as they would on cards. */
static bool advance(Communicator *group, Transfer *transfer) {
    Network *network = group->network;
    bool sending = transfer->direction == SEND;
    Mailbox *mailbox = sending ? &network->mailboxes[group->rank][transfer->peer]
                               : &network->mailboxes[transfer->peer][group->rank];
    if (mailbox->full == sending) return false;
    size_t size = LEAST(transfer->left, MAILBOX_BYTES);
    if (sending && !transfer->left) {
        transfer->posted = false;
        return true;
    }
    if (sending) memcpy(mailbox->bytes, transfer->bytes, size);
    else memcpy(transfer->bytes, mailbox->bytes, size);
    transfer->bytes += size;
    transfer->left -= size;
    transfer->posted = mailbox->full = sending;
    raise_by_one(&network->doorbells[transfer->peer]);
    return true;
}

static void run_exchange(void *argument) {
    Exchange *exchange = argument;
    Counter *doorbell = &exchange->group->network->doorbells[exchange->group->rank];
    for (bool pending = true; pending;) {
        uint32_t rings = *doorbell;
        bool moved = false, taken[2][MAX_RANKS] = {0};
        pending = false;
        for (Transfer *next = exchange->transfers; next < exchange->transfers + exchange->count; next++) {
            /* Transfers that share a mailbox go in order. */
            if ((!next->left && !next->posted) || taken[next->direction][next->peer]) continue;
            pending = taken[next->direction][next->peer] = true;
            moved |= advance(exchange->group, next);
        }
        if (pending && !moved) sleep_until(doorbell, rings + 1);
    }
}

static int start(Exchange *exchange, aclrtStream stream) {
    return submit(stream, run_exchange, exchange, sizeof *exchange);
}

/* Combines one piece from each rank, always in rank order, so that all ranks get the same bits. */
typedef struct {
    char *pieces, *result;
    int ranks, operation;
    int64_t count;
    aclDataType type;
} Reduction;

static Number combine(int operation, Number a, Number b) {
    switch (operation) {
    case SUM: return a + b;
    case PRODUCT: return a * b;
    case MAXIMUM: return a > b ? a : b;
    default: return a < b ? a : b;
    }
}

static void run_reduction(void *argument) {
    Reduction *job = argument;
    size_t width = size_of(job->type);
    for (int64_t first = 0; first < job->count; first += BATCH) {
        int64_t count = LEAST(BATCH, job->count - first);
        Number total[BATCH], piece[BATCH];
        load(total, job->pieces + first * width, job->type, 1, count);
        for (int rank = 1; rank < job->ranks; rank++) {
            load(piece, job->pieces + (rank * job->count + first) * width, job->type, 1, count);
            for (int i = 0; i < count; i++) total[i] = combine(job->operation, total[i], piece[i]);
        }
        store(job->result + first * width, total, job->type, 1, count);
    }
    free(job->pieces);
}

/* Where a rank's share of `count` elements starts. */
static uint64_t share_start(const Communicator *group, int rank, uint64_t count) {
    return count * rank / group->size;
}

static uint64_t share_size(const Communicator *group, int rank, uint64_t count) {
    return share_start(group, rank + 1, count) - share_start(group, rank, count);
}

/* Each rank gets the reduction of its own share of everyone's `count` elements. */
static int reduce_shares(char *input, char *result, uint64_t count, int type, int operation,
                         Communicator *group, aclrtStream stream) {
    uint64_t own = share_size(group, group->rank, count);
    char *pieces = malloc(bytes_in(own * group->size, type));
    Exchange exchange = {.group = group};
    for (int peer = 0; peer < group->size; peer++) {
        add(&exchange, SEND, peer, input + bytes_in(share_start(group, peer, count), type),
            bytes_in(share_size(group, peer, count), type));
        add(&exchange, RECEIVE, peer, pieces + bytes_in(own * peer, type), bytes_in(own, type));
    }
    TRY(start(&exchange, stream));
    Reduction reduction = {pieces, result, group->size, operation, own, acl_type(type)};
    return submit(stream, run_reduction, &reduction, sizeof reduction);
}

/* Each rank's share ends up in everyone's `result` of `count` elements. */
static int gather_shares(char *own, char *result, uint64_t count, int type, Communicator *group,
                         aclrtStream stream) {
    Exchange exchange = {.group = group};
    for (int peer = 0; peer < group->size; peer++) {
        char *place = result + bytes_in(share_start(group, peer, count), type);
        if (peer == group->rank && place == own) continue;
        add(&exchange, SEND, peer, own, bytes_in(share_size(group, group->rank, count), type));
        add(&exchange, RECEIVE, peer, place, bytes_in(share_size(group, peer, count), type));
    }
    return start(&exchange, stream);
}

int HcclAllReduce(char *input, char *result, uint64_t count, int type, int operation,
                  Communicator *group, aclrtStream stream) {
    MAY_FAIL("all-reduce", stream_card(stream));
    char *own = result + bytes_in(share_start(group, group->rank, count), type);
    TRY(reduce_shares(input, own, count, type, operation, group, stream));
    return gather_shares(own, result, count, type, group, stream);
}

int HcclReduceScatter(char *input, char *result, uint64_t count, int type, int operation,
                      Communicator *group, aclrtStream stream) {
    return reduce_shares(input, result, count * group->size, type, operation, group, stream);
}

int HcclAllGather(char *input, char *result, uint64_t count, int type, Communicator *group,
                  aclrtStream stream) {
    return gather_shares(input, result, count * group->size, type, group, stream);
}

int HcclBroadcast(char *bytes, uint64_t count, int type, uint32_t root, Communicator *group,
                  aclrtStream stream) {
    Exchange exchange = {.group = group};
    if (group->rank != (int)root) add(&exchange, RECEIVE, root, bytes, bytes_in(count, type));
    for (int peer = 0; group->rank == (int)root && peer < group->size; peer++)
        if (peer != group->rank) add(&exchange, SEND, peer, bytes, bytes_in(count, type));
    return start(&exchange, stream);
}

int HcclAlltoAll(char *input, uint64_t input_count, int input_type, char *result,
                 uint64_t result_count, int result_type, Communicator *group, aclrtStream stream) {
    size_t sent = bytes_in(input_count, input_type), received = bytes_in(result_count, result_type);
    Exchange exchange = {.group = group};
    for (int peer = 0; peer < group->size; peer++) {
        add(&exchange, SEND, peer, input + peer * sent, sent);
        add(&exchange, RECEIVE, peer, result + peer * received, received);
    }
    return start(&exchange, stream);
}

int HcclAlltoAllV(char *input, const uint64_t *input_counts, const uint64_t *input_starts,
                  int input_type, char *result, const uint64_t *result_counts,
                  const uint64_t *result_starts, int result_type, Communicator *group,
                  aclrtStream stream) {
    Exchange exchange = {.group = group};
    for (int peer = 0; peer < group->size; peer++) {
        add(&exchange, SEND, peer, input + bytes_in(input_starts[peer], input_type),
            bytes_in(input_counts[peer], input_type));
        add(&exchange, RECEIVE, peer, result + bytes_in(result_starts[peer], result_type),
            bytes_in(result_counts[peer], result_type));
    }
    return start(&exchange, stream);
}

typedef struct {
    int direction;
    char *bytes;
    uint64_t count;
    int type;
    uint32_t peer;
} BatchItem;

int HcclBatchSendRecv(BatchItem *items, uint32_t count, Communicator *group, aclrtStream stream) {
    Exchange exchange = {.group = group};
    for (BatchItem *item = items; item < items + count; item++) {
        if (item->peer >= (uint32_t)group->size) return HCCL_E_PARA;
        add(&exchange, item->direction, item->peer, item->bytes, bytes_in(item->count, item->type));
    }
    return start(&exchange, stream);
}

int HcclSend(char *bytes, uint64_t count, int type, uint32_t peer, Communicator *group,
             aclrtStream stream) {
    return HcclBatchSendRecv(&(BatchItem){SEND, bytes, count, type, peer}, 1, group, stream);
}

int HcclRecv(char *bytes, uint64_t count, int type, uint32_t peer, Communicator *group,
             aclrtStream stream) {
    return HcclBatchSendRecv(&(BatchItem){RECEIVE, bytes, count, type, peer}, 1, group, stream);
}

/* torch_npu carries the root info from the first rank to the others, through torch's store. */
int HcclGetRootInfo(SharedName *root) {
    share(sizeof(Network), root);
    return HCCL_SUCCESS;
}

int HcclCommInitRootInfo(uint32_t size, const SharedName *root, uint32_t rank, Communicator **made) {
    if (size > MAX_RANKS || rank >= size) return HCCL_E_PARA;
    Network *network = open_shared(sizeof(Network), *root);
    if (!network) return HCCL_E_TCP_CONNECT;
    raise_by_one(&network->joined);
    sleep_until(&network->joined, size);
    *made = duplicate(&(Communicator){network, rank, size}, sizeof(Communicator));
    return HCCL_SUCCESS;
}

int HcclCommInitRootInfoConfig(uint32_t size, const SharedName *root, uint32_t rank,
                               const void *config, Communicator **made) {
    return HcclCommInitRootInfo(size, root, rank, made);
}

int HcclGetCommAsyncError(Communicator *group, int *error) { return *error = HCCL_SUCCESS; }
