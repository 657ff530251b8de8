/* Devices and contexts. */
#include "double.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { MAX_DEPTH = 16 };

static char contexts[DEVICES];
static atomic_bool active[DEVICES];
static pid_t initialised_by;
static bool worker;
static atomic_int sticky_error;
static __thread char *stack[MAX_DEPTH];
static __thread int depth;

/* Maps a device to its ordinal in this process, and back. */
int double_ordinal(int device) { return worker ? DEVICES - 1 - device : device; }

int double_current_device(void) { return stack[depth] - contexts; }

void *double_context(int device) { return contexts + device; }

static int check_initialised(void) {
    return initialised_by == getpid() ? OK : double_violation(NOT_INITIALIZED, "a call before cuInit or after a fork");
}

static int check_ordinal(int ordinal) {
    TRY(check_initialised());
    return ordinal >= 0 && ordinal < DEVICES ? OK : INVALID_DEVICE;
}

int double_check_context(void) {
    TRY(check_initialised());
    return stack[depth] ? sticky_error : double_violation(INVALID_CONTEXT, "a call with no current context");
}

int double_transfer_faults(void) {
    if (!worker) return OK;
    char word[24];
    snprintf(word, sizeof word, "stall-%d", double_current_device());
    double_stall(word);
    double_stall("stall");
    if (double_fault("hang")) double_hang();
    if (double_fault("crash")) double_crash();
    if (double_fault("device-fault")) sticky_error = ILLEGAL_ADDRESS;
    return sticky_error;
}

int cuInit(unsigned flags) {
    if (flags) return INVALID_VALUE;
    if (initialised_by) return check_initialised();
    worker = double_is_worker();
    if (worker && double_fault("hang-init")) double_hang();
    if (!getenv("CUDA_DOUBLE_DIR") || (worker && double_fault("no-device"))) return NO_DEVICE;
    initialised_by = getpid();
    return OK;
}

int cuDeviceGetCount(int *count) {
    *count = DEVICES;
    return check_initialised();
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return check_ordinal(ordinal);
}

int cuDeviceGetUuid_v2(char *uuid, int ordinal) {
    TRY(check_ordinal(ordinal));
    memset(uuid, 0xa0 + double_ordinal(ordinal), 16);
    return OK;
}

int cuDeviceGetUuid(char *uuid, int ordinal) { return cuDeviceGetUuid_v2(uuid, ordinal); }

/* Each process holds a shared lock for each of its contexts, until it ends. */
static int make_context(int device) {
    char name[24];
    snprintf(name, sizeof name, "context.%d", device);
    if (worker && double_fault("full")) return OUT_OF_MEMORY;
    int file = double_open(name);
    if (double_fault("exclusive") && flock(file, LOCK_EX | LOCK_NB)) {
        close(file);
        return DEVICE_UNAVAILABLE;
    }
    flock(file, LOCK_SH);
    if (!atomic_exchange(&active[device], true)) double_count(CONTEXTS, 1 << device);
    return OK;
}

int cuDevicePrimaryCtxRetain(char **context, int ordinal) {
    TRY(check_ordinal(ordinal));
    int device = double_ordinal(ordinal);
    if (!active[device]) TRY(make_context(device));
    *context = contexts + device;
    return OK;
}

int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *is_active) {
    TRY(check_ordinal(ordinal));
    *flags = 0, *is_active = active[double_ordinal(ordinal)];
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) { return check_ordinal(ordinal); }

int cuCtxSetCurrent(char *context) {
    TRY(check_initialised());
    if (context && (uintptr_t)context - (uintptr_t)contexts >= DEVICES) return INVALID_CONTEXT;
    stack[depth] = context;
    return OK;
}

int cuCtxGetCurrent(char **context) {
    *context = stack[depth];
    return check_initialised();
}

int cuCtxGetDevice(int *ordinal) {
    TRY(double_check_context());
    *ordinal = double_ordinal(double_current_device());
    return OK;
}

int cuCtxPushCurrent_v2(char *context) {
    if (!context || depth + 1 == MAX_DEPTH) return INVALID_CONTEXT;
    depth++;
    int code = cuCtxSetCurrent(context);
    if (code) depth--;
    return code;
}

int cuCtxPopCurrent_v2(char **context) {
    if (!stack[depth]) return double_violation(INVALID_CONTEXT, "a pop with no current context");
    if (context) *context = stack[depth];
    stack[depth] = NULL;
    if (depth) depth--;
    return OK;
}

int cuGetErrorName(int code, const char **name) {
#define NAME(code, text) \
    case code: *name = text; return OK
    switch (code) {
        NAME(OK, "CUDA_SUCCESS");
        NAME(INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE");
        NAME(OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY");
        NAME(NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED");
        NAME(DEVICE_UNAVAILABLE, "CUDA_ERROR_DEVICE_UNAVAILABLE");
        NAME(NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED");
        NAME(NO_DEVICE, "CUDA_ERROR_NO_DEVICE");
        NAME(INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE");
        NAME(INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT");
        NAME(INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE");
        NAME(NOT_READY, "CUDA_ERROR_NOT_READY");
        NAME(ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS");
        NAME(ALREADY_PINNED, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED");
        NAME(NOT_PINNED, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED");
    }
    *name = NULL;
    return INVALID_VALUE;
}
