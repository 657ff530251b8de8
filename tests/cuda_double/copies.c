/* Copies and fills, queued on streams. */
#include "double.h"

#include <stdlib.h>
#include <string.h>

struct side {
    uint64_t address;
    bool on_device;
};
#define HOST(pointer) ((struct side){(uint64_t)(pointer), false})
#define DEVICE(address) ((struct side){address, true})

struct copy {
    struct side to, from;
    size_t len;
    /* What a pageable source held at the call. */
    char staged[];
};

static char *resolve(struct side side, size_t len) {
    if (side.on_device) return double_bytes(side.address, len, NULL);
    return double_bytes(side.address, 1, NULL) ? NULL : (char *)side.address;
}

static bool is_pageable(struct side side, size_t len) {
    return !side.on_device && !double_is_pinned((void *)side.address, len);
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
    bool is_staged = is_pageable(from, len);
    struct copy *copy = malloc(sizeof *copy + (is_staged ? len : 0));
    *copy = (struct copy){to, from, len};
    if (is_staged) copy->from = HOST(memcpy(copy->staged, (void *)from.address, len));
    TRY(double_enqueue(stream, land, copy));
    return is_pageable(to, len) ? cuStreamSynchronize(stream) : OK;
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

struct fill {
    uint64_t address;
    size_t len;
    unsigned char byte;
};

static int run_fill(void *work) {
    struct fill *fill = work;
    char *to = double_bytes(fill->address, fill->len, NULL);
    if (!to) return double_violation(ILLEGAL_ADDRESS, "a fill outside an allocation");
    memset(to, fill->byte, fill->len);
    return OK;
}

int cuMemsetD8Async(uint64_t address, unsigned char byte, size_t len, void *stream) {
    struct fill *fill = malloc(sizeof *fill);
    *fill = (struct fill){address, len, byte};
    return double_enqueue(stream, run_fill, fill);
}
