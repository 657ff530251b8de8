/* cuFile on the double's device memory. It wants registered, aligned memory: any other loses the DMA unannounced. */
#include "double.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    DRIVER_NOT_OPEN = 5001,
    UNSUPPORTED_LIMIT = 5003,
    IO_NOT_SUPPORTED = 5008,
    CUDA_ERROR = 5011,
    POINTER_INVALID = 5012,
    MEMORY_TYPE_INVALID = 5013,
    BEYOND_MAPPING = 5017,
    BAD_FILE_TYPE = 5018,
    BAD_OPEN_FLAG = 5019,
    BAD_VALUE = 5022,
    BUFFER_REGISTERED = 5023,
    BUFFER_NOT_REGISTERED = 5024,
    HANDLE_NOT_REGISTERED = 5027,
    HANDLE_REGISTERED = 5028,
    INTERNAL_ERROR = 5030,
    NO_SECOND_DESCRIPTOR = 5031,
    PINNING_FAILED = 5036,
};
enum { PAGE = 4096, MAX_ENTRIES = 1024, POLL_MODE = 1, ALLOW_COMPAT = 2, NVME_SUPPORTED = 1 << 4, P2PDMA = 1 << 4 };
enum { NVME_P2P_SUPPORTED = 1 << 11 };

typedef struct {
    int code, cuda_code;
} status;
#define STATUS(code) ((status){code, 0})

static struct properties {
    unsigned major, minor;
    size_t poll_threshold, direct_io_size;
    unsigned status_flags, control_flags, features, cache_size, per_buffer_cache_size, pinned_size;
    unsigned batch_size, batch_timeout;
} properties = {0, 0, 4, 16384, 0, ALLOW_COMPAT, 15, 131072, 1024, 4294967292, 128, 5};
static bool driver_open;

/* A handle is a descriptor plus one, so that no key is zero. */
static struct entry {
    enum tally kind;
    uint64_t key;
    size_t len;
} registry[MAX_ENTRIES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct entry *find(enum tally kind, uint64_t key) {
    for (struct entry *entry = registry; entry < registry + MAX_ENTRIES; entry++)
        if (entry->key == key && (!key || entry->kind == kind)) return entry;
    return NULL;
}

/* Zero if it is not registered. */
static size_t registered_len(enum tally kind, uint64_t key) {
    pthread_mutex_lock(&lock);
    struct entry *entry = find(kind, key);
    size_t len = entry ? entry->len : 0;
    pthread_mutex_unlock(&lock);
    return len;
}

static int enter(enum tally kind, uint64_t key, size_t len, int if_present) {
    pthread_mutex_lock(&lock);
    struct entry *slot = find(kind, 0);
    int code = find(kind, key) ? double_violation(if_present, "a second registration") : slot ? OK : INTERNAL_ERROR;
    if (!code) *slot = (struct entry){kind, key, len}, double_count(kind, 1);
    pthread_mutex_unlock(&lock);
    return code;
}

static int leave(enum tally kind, uint64_t key, int if_absent) {
    pthread_mutex_lock(&lock);
    struct entry *entry = key ? find(kind, key) : NULL;
    if (entry) *entry = (struct entry){0}, double_count(kind, -1);
    pthread_mutex_unlock(&lock);
    return entry ? OK : double_violation(if_absent, "a deregistration of something unknown");
}

static int check_ready(void) {
    if (!driver_open) return double_violation(DRIVER_NOT_OPEN, "a call before cuFileDriverOpen");
    return double_check_context() ? CUDA_ERROR : OK;
}

status cuFileDriverOpen(void) {
    FILE *modules = fopen("/proc/modules", "r");
    if (!modules || double_fault("hang-open")) double_hang();
    fclose(modules);
    if (double_fault("crash-open")) double_crash();
    if (double_fault("fail-open")) return STATUS(DRIVER_NOT_OPEN);
    const char *log_path = getenv("CUFILE_LOGFILE_PATH");
    FILE *log = fopen(log_path ? log_path : "cufile.log", "a");
    if (log) fclose(log);
    if (double_fault("nvidia-fs")) properties.major = 2, properties.minor = 17, properties.status_flags = NVME_SUPPORTED;
    if (double_fault("p2pdma")) properties.features |= P2PDMA;
    if (double_fault("nvme-p2p")) properties.status_flags = NVME_P2P_SUPPORTED;
    if (!(properties.control_flags & ALLOW_COMPAT) && !properties.status_flags && !(properties.features & P2PDMA))
        return STATUS(DRIVER_NOT_OPEN);
    driver_open = true;
    return STATUS(OK);
}

status cuFileDriverGetProperties(struct properties *out) {
    *out = properties;
    return STATUS(driver_open ? OK : DRIVER_NOT_OPEN);
}

/* Sizes are in KiB. Once the driver is open, a setting succeeds and does nothing. */
#define SET(field, kib) \
    if (!(kib) || (kib) % 4 || (kib) > UINT32_MAX) return STATUS(UNSUPPORTED_LIMIT); \
    if (!driver_open) properties.field = (kib); \
    return STATUS(OK)

status cuFileSetParameterBool(int parameter, bool value) {
    enum { ALLOW_COMPAT_MODE = 1 };
    if (driver_open || double_fault("old-cufile")) return STATUS(BAD_VALUE);
    if (parameter == ALLOW_COMPAT_MODE && !value) properties.control_flags &= ~ALLOW_COMPAT;
    return STATUS(OK);
}

status cuFileDriverSetPollMode(bool poll, size_t kib) {
    if (!driver_open) properties.control_flags = (properties.control_flags & ~POLL_MODE) | poll;
    SET(poll_threshold, kib);
}
status cuFileDriverSetMaxDirectIOSize(size_t kib) { SET(direct_io_size, kib); }
status cuFileDriverSetMaxCacheSize(size_t kib) { SET(cache_size, kib); }
status cuFileDriverSetMaxPinnedMemSize(size_t kib) { SET(pinned_size, kib); }

struct description {
    int type;
    union {
        int file;
        void *pointer;
    };
    const void *operations;
};

static int register_file(uint64_t *handle, const struct description *description) {
    struct stat about;
    TRY(check_ready());
    if (description->type != 1 || fstat(description->file, &about)) return BAD_VALUE;
    if (!S_ISREG(about.st_mode)) return BAD_FILE_TYPE;
    /* The real one opens the file again by its path. */
    if (!about.st_nlink) return NO_SECOND_DESCRIPTOR;
    if (fcntl(description->file, F_GETFL) & (O_NOFOLLOW | O_NONBLOCK | O_APPEND | O_NOATIME))
        return double_violation(BAD_OPEN_FLAG, "a descriptor with flags that cuFile refuses");
    if (double_fault("refuse-file")) return HANDLE_NOT_REGISTERED;
    double_count(REGISTRATIONS, 1);
    return enter(HANDLES, *handle = description->file + 1, 1, HANDLE_REGISTERED);
}

status cuFileHandleRegister(uint64_t *handle, struct description *description) {
    return STATUS(register_file(handle, description));
}

void cuFileHandleDeregister(uint64_t handle) {
    if (fcntl(handle - 1, F_GETFL) < 0) double_violation(OK, "a descriptor was closed while registered");
    leave(HANDLES, handle, HANDLE_NOT_REGISTERED);
}

static int register_buffer(uint64_t base, size_t len) {
    enum origin origin;
    TRY(check_ready());
    if (!len || !double_bytes(base, len, &origin)) return double_violation(POINTER_INVALID, "a bad buffer");
    if (origin == POOLED) return MEMORY_TYPE_INVALID;
    if (double_fault("refuse-buffer") || (origin == IMPORTED && double_fault("refuse-import"))) return PINNING_FAILED;
    return enter(BUFFERS, base, len, BUFFER_REGISTERED);
}

status cuFileBufRegister(uint64_t base, size_t len, int flags) {
    return STATUS(flags ? BAD_VALUE : register_buffer(base, len));
}

status cuFileBufDeregister(uint64_t base) {
    if (!double_bytes(base, 1, NULL)) double_violation(OK, "memory was released while registered");
    return STATUS(leave(BUFFERS, base, BUFFER_NOT_REGISTERED));
}

status cuFileStreamRegister(uint64_t stream, unsigned flags) {
    double_raise(STREAM_FLAGS, flags);
    return STATUS(flags > 15 || !stream ? BAD_VALUE : enter(STREAMS, stream, 1, BAD_VALUE));
}

status cuFileStreamDeregister(uint64_t stream) { return STATUS(leave(STREAMS, stream, BAD_VALUE)); }

static ssize_t fail(int code) {
    errno = code;
    return -1;
}

/* Unaligned requests work on a direct descriptor too, through a buffered one. */
static ssize_t move(bool writing, int file, char *bytes, size_t len, off_t offset) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    int used = (len | offset) % PAGE ? open(path, (writing ? O_WRONLY : O_RDONLY) | O_CLOEXEC) : file;
    char *aligned = aligned_alloc(PAGE, (len / PAGE + 1) * PAGE);
    if (writing) memcpy(aligned, bytes, len);
    if (writing && (double_fault("corrupt") || double_fault("half-way"))) aligned[len / 2] ^= 1;
    ssize_t moved = writing ? pwrite(used, aligned, len, offset) : pread(used, aligned, len, offset);
    int error = errno;
    if (!writing && moved > 0) memcpy(bytes, aligned, moved);
    free(aligned);
    if (used != file) close(used);
    if (double_fault("half-way")) return -INTERNAL_ERROR;
    return moved < 0 ? fail(error) : moved;
}

static ssize_t transfer(bool writing, uint64_t handle, uint64_t base, size_t len, off_t offset, off_t at) {
    if (check_ready() || double_transfer_faults()) return -CUDA_ERROR;
    size_t room = registered_len(BUFFERS, base);
    if (!registered_len(HANDLES, handle)) return -double_violation(HANDLE_NOT_REGISTERED, "an unknown file handle");
    if (!room) return -double_violation(BUFFER_NOT_REGISTERED, "a pointer that is not a registered base");
    if (offset < 0 || at < 0) return fail(double_violation(BAD_VALUE, "a negative offset"));
    char *bytes = double_bytes(base + at, len, NULL);
    if (!bytes || at + len > room) return fail(double_violation(BEYOND_MAPPING, "access beyond a registered buffer"));
    if (writing && (fcntl(handle - 1, F_GETFL) & O_ACCMODE) == O_RDONLY) return fail(BAD_OPEN_FLAG);
    if ((base + at) % PAGE) return fail(double_violation(EPERM, "an unaligned address, which rules out DMA"));
    double_count(writing ? WRITES : READS, 1);
    if (double_fault("errno")) return fail(ENOSPC);
    if (double_fault("code-in-errno")) return fail(BEYOND_MAPPING);
    if (double_fault("negated-code")) return -INTERNAL_ERROR;
    if (double_fault("refuse-io")) return -IO_NOT_SUPPORTED;
    if (double_fault("eof")) return 0;
    if (double_fault("short") && len >= 2 * PAGE) len = len / 2 / PAGE * PAGE;
    return move(writing, handle - 1, bytes, len, offset);
}

ssize_t cuFileRead(uint64_t handle, uint64_t base, size_t len, off_t offset, off_t at) {
    return transfer(false, handle, base, len, offset, at);
}

ssize_t cuFileWrite(uint64_t handle, uint64_t base, size_t len, off_t offset, off_t at) {
    return transfer(true, handle, base, len, offset, at);
}

/* The arguments are read only when the stream reaches the call. */
struct queued {
    bool writing;
    uint64_t handle, base;
    size_t *len;
    off_t *offset, *at;
    ssize_t *result;
};

static atomic_int calls_queued;

static int run_queued(void *work) {
    calls_queued--;
    struct queued *call = work;
    *call->result = transfer(call->writing, call->handle, call->base, *call->len, *call->offset, *call->at);
    return double_check_context();
}

static status queue(struct queued call, void *stream) {
    int code = check_ready();
    if (code) return STATUS(code);
    double_count(STREAM_CALLS, 1);
    double_raise(MOST_STREAM_CALLS, ++calls_queued);
    code = double_enqueue(stream, run_queued, memcpy(malloc(sizeof call), &call, sizeof call));
    return (status){code ? CUDA_ERROR : OK, code};
}

status cuFileReadAsync(uint64_t handle, uint64_t base, size_t *len, off_t *offset, off_t *at, ssize_t *result,
                       void *stream) {
    return queue((struct queued){false, handle, base, len, offset, at, result}, stream);
}

status cuFileWriteAsync(uint64_t handle, uint64_t base, size_t *len, off_t *offset, off_t *at, ssize_t *result,
                        void *stream) {
    return queue((struct queued){true, handle, base, len, offset, at, result}, stream);
}
