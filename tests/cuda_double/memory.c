/* Device memory and IPC. An allocation is a memfd; its device address is a separate range that faults when touched. */
#include "double.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_ALLOCATIONS = 4096, MAX_PINNED = 256, MAGIC = 0x43554441 };

typedef union {
    char bytes[64];
    struct {
        int magic, pid, file, device;
        uint64_t inode, len;
    };
} ipc_handle;

static struct allocation {
    uint64_t base, id;
    char *bytes;
    int file, opens;
    enum origin origin;
    ipc_handle handle;
} allocations[MAX_ALLOCATIONS];
static struct range {
    const char *start;
    size_t len;
} pinned[MAX_PINNED];
static uint64_t last_id;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}
#define LOCK_UNTIL_RETURN __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define EACH(name) for (struct allocation *name = allocations; name < allocations + MAX_ALLOCATIONS; name++)

static struct allocation *containing(uint64_t address) {
    EACH(each) if (each->base && address - each->base < each->handle.len) return each;
    return NULL;
}

static int add(uint64_t *address, int file, ipc_handle handle, enum origin origin) {
    EACH(slot) {
        if (slot->base) continue;
        char *bytes = mmap(NULL, handle.len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (bytes == MAP_FAILED) break;
        void *base = mmap(NULL, handle.len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *slot = (struct allocation){*address = (uint64_t)base, ++last_id, bytes, file, 1, origin, handle};
        double_count(origin == IMPORTED ? IMPORTS : ALLOCATIONS, 1);
        double_count(origin == IMPORTED ? IPC_OPENS : MALLOCS, 1);
        return OK;
    }
    close(file);
    return OUT_OF_MEMORY;
}

static void discard(struct allocation *allocation) {
    munmap((void *)allocation->base, allocation->handle.len);
    munmap(allocation->bytes, allocation->handle.len);
    close(allocation->file);
    allocation->base = 0;
}

char *double_bytes(uint64_t address, size_t len, enum origin *origin) {
    LOCK_UNTIL_RETURN;
    struct allocation *found = containing(address);
    if (!found || len > found->handle.len - (address - found->base)) return NULL;
    if (origin) *origin = found->origin;
    return found->bytes + (address - found->base);
}

static int allocate(uint64_t *address, size_t len, enum origin origin) {
    TRY(double_check_context());
    if (!len) return INVALID_VALUE;
    if (double_fault("no-memory")) return OUT_OF_MEMORY;
    struct stat status;
    int file = memfd_create("cuda-double", MFD_CLOEXEC);
    if (ftruncate(file, len) || fstat(file, &status)) {
        close(file);
        return OUT_OF_MEMORY;
    }
    ipc_handle handle = {{0}};
    handle.magic = MAGIC, handle.pid = getpid(), handle.file = file, handle.device = double_current_device();
    handle.inode = status.st_ino, handle.len = len;
    LOCK_UNTIL_RETURN;
    return add(address, file, handle, origin);
}

int cuMemAlloc_v2(uint64_t *address, size_t len) { return allocate(address, len, PLAIN); }

int cuMemAllocAsync(uint64_t *address, size_t len, void *stream) {
    (void)stream;
    return allocate(address, len, POOLED);
}

int cuMemFree_v2(uint64_t address) {
    TRY(cuCtxSynchronize());
    LOCK_UNTIL_RETURN;
    struct allocation *found = containing(address);
    if (!found || found->base != address || found->origin == IMPORTED)
        return double_violation(INVALID_VALUE, "a free of something that this process did not allocate");
    /* Importers hold a shared lock. */
    if (flock(found->file, LOCK_EX | LOCK_NB)) double_violation(OK, "a free of memory that is still imported");
    discard(found);
    double_count(ALLOCATIONS, -1);
    return OK;
}

int cuMemGetAddressRange_v2(uint64_t *base, size_t *len, uint64_t address) {
    TRY(double_check_context());
    LOCK_UNTIL_RETURN;
    struct allocation *found = containing(address);
    if (!found) return INVALID_VALUE;
    if (base) *base = found->base;
    if (len) *len = found->handle.len;
    return OK;
}

int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
    enum { MEMORY_TYPE = 2, BUFFER_ID = 7, DEVICE_ORDINAL = 9, IPC_CAPABLE = 10, RANGE_START = 11, RANGE_SIZE = 12 };
    enum { CONTEXT = 1, ON_DEVICE = 2 };
    LOCK_UNTIL_RETURN;
    struct allocation *found = containing(address);
    switch (found ? attribute : 0) {
    case CONTEXT: *(void **)value = found->origin == POOLED ? NULL : double_context(found->handle.device); return OK;
    case MEMORY_TYPE: *(unsigned *)value = ON_DEVICE; return OK;
    case BUFFER_ID: *(uint64_t *)value = found->id; return OK;
    case DEVICE_ORDINAL: *(int *)value = double_ordinal(found->handle.device); return OK;
    case IPC_CAPABLE: *(bool *)value = found->origin == PLAIN; return OK;
    case RANGE_START: *(uint64_t *)value = found->base; return OK;
    case RANGE_SIZE: *(size_t *)value = found->handle.len; return OK;
    default: return INVALID_VALUE;
    }
}

/* Any address inside an allocation gives the handle of all of it. */
int cuIpcGetMemHandle(ipc_handle *handle, uint64_t address) {
    TRY(double_check_context());
    LOCK_UNTIL_RETURN;
    struct allocation *found = containing(address);
    if (!found || found->origin != PLAIN) return INVALID_VALUE;
    *handle = found->handle;
    return OK;
}

int cuIpcOpenMemHandle_v2(uint64_t *address, ipc_handle handle, unsigned flags) {
    TRY(double_check_context());
    if (handle.magic != MAGIC || flags > 1 || double_fault("no-ipc")) return INVALID_VALUE;
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    /* These devices are not peers. */
    if (handle.device != double_current_device()) return INVALID_DEVICE;
    LOCK_UNTIL_RETURN;
    EACH(each) {
        if (!each->base || memcmp(&each->handle, &handle, sizeof handle)) continue;
        each->opens++;
        *address = each->base;
        double_count(IMPORTS, 1);
        return OK;
    }
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.file);
    if (stat(path, &status) || status.st_ino != handle.inode || (uint64_t)status.st_size != handle.len)
        return INVALID_HANDLE;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return INVALID_HANDLE;
    flock(file, LOCK_SH);
    return add(address, file, handle, IMPORTED);
}

int cuIpcCloseMemHandle(uint64_t address) {
    TRY(double_check_context());
    LOCK_UNTIL_RETURN;
    struct allocation *found = containing(address);
    if (!found || found->base != address || found->origin != IMPORTED)
        return double_violation(INVALID_VALUE, "a close of something that is not an import");
    if (!--found->opens) discard(found);
    double_count(IMPORTS, -1);
    return OK;
}

static struct range *find_pinned(const void *start) {
    for (int i = 0; i < MAX_PINNED; i++)
        if (pinned[i].start == start) return &pinned[i];
    return NULL;
}

bool double_is_pinned(const void *start, size_t len) {
    LOCK_UNTIL_RETURN;
    for (struct range *range = pinned; range < pinned + MAX_PINNED; range++) {
        size_t skip = (uintptr_t)start - (uintptr_t)range->start;
        if (skip < range->len && len <= range->len - skip) return true;
    }
    return false;
}

int cuMemHostRegister_v2(void *start, size_t len, unsigned flags) {
    (void)flags;
    TRY(double_check_context());
    if (!start || !len) return INVALID_VALUE;
    LOCK_UNTIL_RETURN;
    if (find_pinned(start)) return ALREADY_PINNED;
    struct range *slot = find_pinned(NULL);
    if (!slot || double_fault("refuse-pin")) return OUT_OF_MEMORY;
    *slot = (struct range){start, len};
    double_count(PINNED, 1);
    return OK;
}

int cuMemHostGetDevicePointer_v2(uint64_t *address, void *host, unsigned flags) {
    TRY(double_check_context());
    *address = (uint64_t)host;
    return !flags && double_is_pinned(host, 1) ? OK : INVALID_VALUE;
}

int cuMemHostUnregister(void *start) {
    TRY(cuCtxSynchronize());
    LOCK_UNTIL_RETURN;
    struct range *slot = start ? find_pinned(start) : NULL;
    if (!slot) return NOT_PINNED;
    *slot = (struct range){0};
    double_count(PINNED, -1);
    return OK;
}

int cuMemFreeAsync(uint64_t address, void *stream) {
    (void)stream;
    return cuMemFree_v2(address);
}
