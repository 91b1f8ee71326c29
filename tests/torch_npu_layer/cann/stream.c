/* A stream is a queue with a thread of its own, so a missing wait really reads stale data. */
#include "stand_in.h"

typedef struct Task {
    void (*work)(void *);
    void *argument;
    struct Task *next;
} Task;

struct Stream {
    int device, id;
    Task *first, **end;
    Counter submitted, finished;
    Stream *older;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream *_Atomic newest;

int stream_card(const Stream *stream) { return card_of(stream->device); }

static void *serve(void *argument) {
    for (Stream *stream = argument;;) {
        sleep_until(&stream->submitted, stream->finished + 1);
        pthread_mutex_lock(&lock);
        Task *task = stream->first;
        stream->first = task->next;
        if (!stream->first) stream->end = &stream->first;
        pthread_mutex_unlock(&lock);
        task->work(task->argument);
        free(task->argument);
        free(task);
        raise_by_one(&stream->finished);
    }
    return NULL;
}

aclError submit(Stream *stream, void (*work)(void *), const void *argument, size_t size) {
    Task *task = duplicate(&(Task){work, duplicate(argument, size), NULL}, sizeof(Task));
    pthread_mutex_lock(&lock);
    /* torch_npu makes streams by the dozen and uses few, so the thread starts with the work. */
    pthread_t thread;
    if (!stream->submitted && pthread_create(&thread, NULL, serve, stream))
        give_up("cannot start a stream's thread");
    *stream->end = task;
    stream->end = &task->next;
    raise_by_one(&stream->submitted);
    pthread_mutex_unlock(&lock);
    return ACL_SUCCESS;
}

aclError aclrtCreateStream(aclrtStream *made) {
    int device;
    TRY(current_device(&device));
    Stream *stream = calloc(1, sizeof *stream);
    stream->device = device;
    stream->end = &stream->first;
    pthread_mutex_lock(&lock);
    stream->older = newest;
    stream->id = newest ? newest->id + 1 : 0;
    *made = newest = stream;
    pthread_mutex_unlock(&lock);
    return ACL_SUCCESS;
}

aclError aclrtCreateStreamWithConfig(aclrtStream *made, uint32_t priority, uint32_t flags) {
    return aclrtCreateStream(made);
}

aclError aclrtStreamGetId(aclrtStream stream, int32_t *id) {
    *id = ((Stream *)stream)->id;
    return ACL_SUCCESS;
}

aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus *status) {
    Stream *stream = handle;
    bool idle = stream->finished == stream->submitted;
    *status = idle ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
    return ACL_SUCCESS;
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
    Stream *stream = handle;
    sleep_until(&stream->finished, stream->submitted);
    return synchronised(stream_card(stream));
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) {
    return aclrtSynchronizeStream(stream);
}

aclError aclrtSynchronizeDevice(void) {
    int device;
    TRY(current_device(&device));
    for (Stream *stream = newest; stream; stream = stream->older)
        if (stream->device == device) TRY(aclrtSynchronizeStream(stream));
    return ACL_SUCCESS;
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t timeout) { return aclrtSynchronizeDevice(); }
