/* Streams, events and copies. Queued work runs as late as CUDA allows, so a missing wait shows as wrong bytes. */
#include "double.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STREAMS = 1024, NON_BLOCKING = 1, PER_THREAD_STREAM = 2 };

struct step {
    int (*run)(void *work);
    void *work;
    struct step *next;
};

/* The first is the default stream. */
static struct stream {
    pthread_mutex_t lock;
    struct step *first, *last;
    _Atomic bool in_use;
    bool blocking;
} streams[MAX_STREAMS] = {{.in_use = true, .blocking = true}};

struct event {
    void *stream;
    bool pending;
};

static int find(void *handle, struct stream **stream) {
    TRY(double_check_context());
    *stream = (uintptr_t)handle <= PER_THREAD_STREAM ? streams : handle;
    if ((uintptr_t)*stream - (uintptr_t)streams < sizeof streams && (*stream)->in_use) return OK;
    return double_violation(INVALID_HANDLE, "an unknown stream");
}

int double_enqueue(void *handle, int (*run)(void *work), void *work) {
    struct stream *stream;
    TRY(find(handle, &stream));
    struct step *step = malloc(sizeof *step);
    *step = (struct step){run, work, NULL};
    pthread_mutex_lock(&stream->lock);
    *(stream->first ? &stream->last->next : &stream->first) = step;
    stream->last = step;
    pthread_mutex_unlock(&stream->lock);
    return OK;
}

static int drain(struct stream *stream) {
    int code = OK;
    pthread_mutex_lock(&stream->lock);
    for (struct step *step; (step = stream->first); free(step)) {
        if (!code) code = step->run(step->work);
        free(step->work);
        stream->first = step->next;
    }
    pthread_mutex_unlock(&stream->lock);
    return code;
}

static int drain_all(bool only_blocking) {
    for (struct stream *stream = streams; stream < streams + MAX_STREAMS; stream++)
        if (stream->in_use && (stream->blocking || !only_blocking)) TRY(drain(stream));
    return OK;
}

int cuCtxSynchronize(void) {
    TRY(double_check_context());
    return drain_all(false);
}

int cuStreamSynchronize(void *handle) {
    struct stream *stream;
    TRY(find(handle, &stream));
    return stream == streams ? drain_all(true) : drain(stream);
}

int cuStreamCreate(void **handle, unsigned flags) {
    TRY(double_check_context());
    for (struct stream *stream = streams; stream < streams + MAX_STREAMS; stream++) {
        if (atomic_exchange(&stream->in_use, true)) continue;
        stream->blocking = !(flags & NON_BLOCKING);
        *handle = stream;
        return OK;
    }
    return OUT_OF_MEMORY;
}

int cuStreamDestroy_v2(void *handle) {
    struct stream *stream;
    TRY(find(handle, &stream));
    if (stream == streams) return INVALID_HANDLE;
    drain(stream);
    stream->in_use = false;
    return OK;
}

int cuEventCreate(struct event **event, unsigned flags) {
    (void)flags;
    TRY(double_check_context());
    *event = calloc(1, sizeof **event);
    return OK;
}

int cuEventRecord(struct event *event, void *handle) {
    struct stream *stream;
    TRY(find(handle, &stream));
    *event = (struct event){handle, stream->first != NULL};
    return OK;
}

int cuEventSynchronize(struct event *event) {
    event->pending = false;
    return cuStreamSynchronize(event->stream);
}

/* Behind queued work, the first query says "not ready" and the second lets the work land, unless the GPU is busy. */
int cuEventQuery(struct event *event) {
    struct stream *stream;
    TRY(find(event->stream, &stream));
    if (!event->pending || !stream->first) return cuEventSynchronize(event);
    event->pending = double_fault("busy");
    return NOT_READY;
}

int cuEventDestroy_v2(struct event *event) {
    free(event);
    return OK;
}

struct side {
    uint64_t address;
    bool on_device;
};
#define HOST(pointer) ((struct side){(uint64_t)(pointer), false})
#define DEVICE(address) ((struct side){address, true})

struct copy {
    struct side to, from;
    size_t len;
};

static char *resolve(struct side side, size_t len) {
    if (side.on_device) return double_bytes(side.address, len, NULL);
    return double_bytes(side.address, 1, NULL) ? NULL : (char *)side.address;
}

static int land(void *work) {
    struct copy *copy = work;
    TRY(double_transfer_faults());
    char *to = resolve(copy->to, copy->len), *from = resolve(copy->from, copy->len);
    if (!to || !from) return double_violation(ILLEGAL_ADDRESS, "memory was released under a queued copy");
    memmove(to, from, copy->len);
    return OK;
}

static int queue_copy(struct side to, struct side from, size_t len, void *stream) {
    TRY(double_check_context());
    if (!len) return OK;
    if (!resolve(to, len) || !resolve(from, len))
        return double_violation(INVALID_VALUE, "a copy outside an allocation, or with the wrong kind of pointer");
    struct copy *copy = malloc(sizeof *copy);
    *copy = (struct copy){to, from, len};
    return double_enqueue(stream, land, copy);
}

static int copy_now(struct side to, struct side from, size_t len) {
    TRY(cuStreamSynchronize(NULL));
    TRY(queue_copy(to, from, len, NULL));
    return cuStreamSynchronize(NULL);
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t len, void *stream) {
    return queue_copy(DEVICE(to), HOST(from), len, stream);
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t len, void *stream) {
    return queue_copy(HOST(to), DEVICE(from), len, stream);
}

int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t len, void *stream) {
    return queue_copy(DEVICE(to), DEVICE(from), len, stream);
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t len) { return copy_now(DEVICE(to), HOST(from), len); }

int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t len) { return copy_now(HOST(to), DEVICE(from), len); }

/* Despite its name, the real one does not wait for the device either. */
int cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t len) { return queue_copy(DEVICE(to), DEVICE(from), len, NULL); }
