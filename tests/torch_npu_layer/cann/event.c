/* Events. Each record takes a ticket, and a wait is for the last ticket taken before it. */
#include "stand_in.h"

#include <time.h>

/* What the processes that share an interprocess event have in common. */
typedef struct {
    Counter recorded, reached;
    double milliseconds;
} Progress;

typedef struct {
    Progress *progress;
    uint32_t flags;
    int card;
    SharedName name;
} Event;

typedef struct {
    Progress *progress;
    uint32_t ticket;
} Mark;

static void reach(void *argument) {
    Mark *mark = argument;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    mark->progress->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    raise_to(&mark->progress->reached, mark->ticket);
}

static void await(void *argument) {
    Mark *mark = argument;
    sleep_until(&mark->progress->reached, mark->ticket);
}

static bool is_reached(const Event *event) {
    return event->progress->reached >= event->progress->recorded;
}

aclError aclrtCreateEventExWithFlag(aclrtEvent *made, uint32_t flags) {
    int device;
    TRY(current_device(&device));
    Event event = {.flags = flags, .card = card_of(device)};
    if (flags & ACL_EVENT_IPC) {
        MAY_FAIL("ipc", event.card);
        event.progress = share(sizeof(Progress), &event.name);
    } else {
        event.progress = calloc(1, sizeof(Progress));
    }
    *made = duplicate(&event, sizeof event);
    return ACL_SUCCESS;
}

aclError aclrtCreateEventWithFlag(aclrtEvent *made, uint32_t flags) {
    return aclrtCreateEventExWithFlag(made, flags);
}

aclError aclrtIpcGetEventHandle(aclrtEvent handle, aclrtIpcEventHandle *exported) {
    Event *event = handle;
    if (!(event->flags & ACL_EVENT_IPC)) return ACL_ERROR_RT_PARAM_INVALID;
    memset(exported, 0, sizeof *exported);
    memcpy(exported, &event->name, sizeof event->name);
    return ACL_SUCCESS;
}

aclError aclrtIpcOpenEventHandle(aclrtIpcEventHandle exported, aclrtEvent *made) {
    int device;
    TRY(current_device(&device));
    Event event = {.flags = ACL_EVENT_IPC, .card = card_of(device)};
    memcpy(&event.name, &exported, sizeof event.name);
    event.progress = open_shared(sizeof(Progress), event.name);
    if (!event.progress) return ACL_ERROR_RT_PARAM_INVALID;
    *made = duplicate(&event, sizeof event);
    return ACL_SUCCESS;
}

aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream) {
    Progress *progress = ((Event *)handle)->progress;
    return submit(stream, reach, &(Mark){progress, ++progress->recorded}, sizeof(Mark));
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent handle) {
    MAY_FAIL("wait", stream_card(stream));
    Progress *progress = ((Event *)handle)->progress;
    return submit(stream, await, &(Mark){progress, progress->recorded}, sizeof(Mark));
}

aclError aclrtSynchronizeEvent(aclrtEvent handle) {
    Event *event = handle;
    MAY_FAIL("wait", event->card);
    sleep_until(&event->progress->reached, event->progress->recorded);
    return synchronised(event->card);
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus *status) {
    *status = is_reached(event) ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    return ACL_SUCCESS;
}

static bool has_time(const Event *event) {
    return event->flags & ACL_EVENT_TIME_LINE && event->progress->recorded && is_reached(event);
}

aclError aclrtEventElapsedTime(float *milliseconds, aclrtEvent start, aclrtEvent end) {
    if (!has_time(start) || !has_time(end)) return ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID;
    *milliseconds = ((Event *)end)->progress->milliseconds - ((Event *)start)->progress->milliseconds;
    return ACL_SUCCESS;
}
