/* Streams and events. Queued work runs as late as CUDA allows, so a missing wait shows as wrong bytes. */
#include "double.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_STREAMS = 1024, NON_BLOCKING = 1, PER_THREAD_STREAM = 2, BLOCKING_SYNC = 1 };

struct step {
    int (*run)(void *work);
    void *work;
    struct step *next;
};

/* The first of them are the devices' default streams. */
static struct stream {
    pthread_mutex_t queue_lock, run_lock;
    struct step *first, *last;
    atomic_long queued, done;
    atomic_int error;
    atomic_bool in_use;
    bool blocking;
    int device;
} streams[MAX_STREAMS];

/* A place in a stream's queue. */
struct event {
    struct stream *stream;
    long position;
    bool spins, was_polled;
};

static int find(void *handle, struct stream **stream) {
    TRY(double_check_context());
    *stream = (uintptr_t)handle <= PER_THREAD_STREAM ? streams + double_current_device() : handle;
    if (*stream == streams + double_current_device()) return OK;
    if ((uintptr_t)*stream - (uintptr_t)streams >= sizeof streams || !(*stream)->in_use)
        return double_violation(INVALID_HANDLE, "an unknown stream");
    return (*stream)->device == double_current_device() ? OK : double_violation(INVALID_HANDLE, "another GPU's stream");
}

int double_enqueue(void *handle, int (*run)(void *work), void *work) {
    struct stream *stream;
    TRY(find(handle, &stream));
    struct step *step = malloc(sizeof *step);
    *step = (struct step){run, work, NULL};
    pthread_mutex_lock(&stream->queue_lock);
    *(stream->first ? &stream->last->next : &stream->first) = step;
    stream->last = step;
    stream->queued++;
    pthread_mutex_unlock(&stream->queue_lock);
    return OK;
}

static void run_first_step(struct stream *stream) {
    pthread_mutex_lock(&stream->queue_lock);
    struct step *step = stream->first;
    stream->first = step->next;
    pthread_mutex_unlock(&stream->queue_lock);
    if (!stream->error) stream->error = step->run(step->work);
    free(step->work);
    free(step);
    stream->done++;
}

/* It never blocks on the lock, whose holder may be at a later step that waits for this very thread. */
static int run_up_to(struct stream *stream, long position) {
    while (stream->done < position) {
        if (pthread_mutex_trylock(&stream->run_lock)) {
            usleep(500);
            continue;
        }
        if (stream->done < position) run_first_step(stream);
        pthread_mutex_unlock(&stream->run_lock);
    }
    return stream->error;
}

static int run_device(bool only_blocking) {
    int device = double_current_device();
    for (struct stream *stream = streams + DEVICES; stream < streams + MAX_STREAMS; stream++)
        if (stream->in_use && stream->device == device && (stream->blocking || !only_blocking))
            TRY(run_up_to(stream, stream->queued));
    return run_up_to(streams + device, streams[device].queued);
}

int cuCtxSynchronize(void) {
    TRY(double_check_context());
    double_count(SYNCS, 1);
    return run_device(false);
}

int cuStreamSynchronize(void *handle) {
    struct stream *stream;
    TRY(find(handle, &stream));
    double_count(SYNCS, 1);
    return stream < streams + DEVICES ? run_device(true) : run_up_to(stream, stream->queued);
}

int cuStreamCreate(void **handle, unsigned flags) {
    TRY(double_check_context());
    if (double_fault("no-streams")) return OUT_OF_MEMORY;
    for (struct stream *stream = streams + DEVICES; stream < streams + MAX_STREAMS; stream++) {
        if (atomic_exchange(&stream->in_use, true)) continue;
        stream->blocking = !(flags & NON_BLOCKING), stream->device = double_current_device();
        *handle = stream;
        return OK;
    }
    return OUT_OF_MEMORY;
}

int cuStreamDestroy_v2(void *handle) {
    struct stream *stream;
    TRY(find(handle, &stream));
    if (stream < streams + DEVICES) return INVALID_HANDLE;
    run_up_to(stream, stream->queued);
    stream->in_use = false;
    return OK;
}

int cuEventCreate(struct event **event, unsigned flags) {
    TRY(double_check_context());
    *event = malloc(sizeof **event);
    **event = (struct event){.stream = streams, .spins = !(flags & BLOCKING_SYNC)};
    return OK;
}

int cuEventRecord(struct event *event, void *handle) {
    TRY(find(handle, &event->stream));
    event->position = event->stream->queued, event->was_polled = false;
    return OK;
}

int cuEventSynchronize(struct event *event) {
    if (event->spins) double_count(POLLS, 1);
    return run_up_to(event->stream, event->position);
}

/* Behind queued work, the first query says "not ready" and the second lets the work land, unless the GPU is busy. */
int cuEventQuery(struct event *event) {
    double_count(POLLS, 1);
    bool is_early = event->stream->done < event->position && (!event->was_polled || double_fault("busy"));
    event->was_polled = true;
    return is_early ? NOT_READY : run_up_to(event->stream, event->position);
}

int cuEventDestroy_v2(struct event *event) {
    free(event);
    return OK;
}

static int await_event(void *work) {
    struct event *event = work;
    return run_up_to(event->stream, event->position);
}

int cuStreamWaitEvent(void *handle, struct event *event, unsigned flags) {
    if (flags) return INVALID_VALUE;
    struct event *copy = malloc(sizeof *copy);
    *copy = *event;
    return double_enqueue(handle, await_event, copy);
}

struct awaited_value {
    const _Atomic uint32_t *address;
    uint32_t at_least;
};

static int await_value(void *work) {
    struct awaited_value *awaited = work;
    for (;; usleep(500)) {
        if (!double_is_pinned(awaited->address, 4)) return double_violation(ILLEGAL_ADDRESS, "a wait on released memory");
        if (*awaited->address >= awaited->at_least) return OK;
    }
}

int cuStreamWaitValue32_v2(void *handle, const _Atomic uint32_t *address, uint32_t at_least, unsigned flags) {
    if (double_fault("no-stream-wait")) return NOT_SUPPORTED;
    if (flags || !double_is_pinned(address, 4)) return double_violation(INVALID_VALUE, "a wait on pageable memory");
    struct awaited_value *awaited = malloc(sizeof *awaited);
    *awaited = (struct awaited_value){address, at_least};
    return double_enqueue(handle, await_value, awaited);
}

static int stay_busy(void *unused) {
    (void)unused;
    double_stall("busy");
    return OK;
}

int double_occupy(void *handle) { return double_enqueue(handle, stay_busy, NULL); }
