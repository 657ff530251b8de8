/* A stand-in for libcuda and libcufile that works across processes and is strict where the real ones are.
 *
 * `build.sh OUT` makes OUT/cuda and OUT/cufile for LD_LIBRARY_PATH, and OUT/proc_modules.so for LD_PRELOAD.
 * Like the real cuFile, this one hangs without /proc/modules; the preload supplies an empty one.
 *
 * There are two devices, whose UUIDs are sixteen bytes of 0xa0 and of 0xa1. A `gpu-worker` process sees them in
 * reverse order. Asynchronous copies and cuMemcpyDtoD land only on synchronisation. Memory from cuMemAllocAsync
 * cannot be exported.
 *
 * CUDA_DOUBLE_DIR names a directory, without which there is no device. In it:
 *
 *   live.PID     JSON: that process's allocations, imports, pinned, buffers, handles and streams (the last three
 *                as registered with cuFile), and its counts of reads, writes and stream_calls. It outlives the process.
 *   violations   a line for each broken rule; absent if there were none
 *   waiting      the pid of the last process to reach a hang or a stall
 *   fault        words that the test writes, read afresh at every call:
 *
 *     in a worker, when it transfers or copies:
 *       hang            never return            stall           wait until the word is removed
 *       crash           die by SIGSEGV          device-fault    this and all later calls fail with 700
 *     in any process, at cuEventQuery:
 *       busy            an event behind queued work stays "not ready"
 *     in a worker, at cuInit:
 *       hang-init       never return            no-device       fail with 100
 *     in cuFileDriverOpen:
 *       hang-open, crash-open, fail-open (5001)
 *       gpudirect       report nvidia-fs with compatibility mode forbidden; the default is compatibility mode
 *       gpudirect-or-compat   report nvidia-fs with compatibility mode allowed
 *     in cuFile's reads and writes:
 *       short           move about half         eof             move nothing
 *       errno           -1, errno ENOSPC        code-in-errno   -1, errno 5017
 *       negated-code    -5030                   refuse-io       -5008
 *     in registration:
 *       refuse-file (5027), refuse-buffer (5036), refuse-import (5036, imported memory only), refuse-pin
 */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_PINNED = 712,
    NOT_PINNED = 713,
};

#define TRY(call) \
    do { \
        int failure = (call); \
        if (failure) return failure; \
    } while (0)

/* controls.c */
enum tally { ALLOCATIONS, IMPORTS, PINNED, BUFFERS, HANDLES, STREAMS, READS, WRITES, STREAM_CALLS, TALLIES };
bool double_is_worker(void);
bool double_fault(const char *word);
void double_hang(void);
void double_stall(void);
void double_crash(void);
void double_count(enum tally tally, int change);
int double_violation(int code, const char *rule);

/* context.c */
int double_check_context(void);
int double_current_device(void);
int double_ordinal(int device);
/* Acts out hang, stall, crash and device-fault. */
int double_transfer_faults(void);

/* memory.c */
enum origin { PLAIN, POOLED, IMPORTED };
/* Where the CPU finds a device range, or null if it is not inside one allocation. `origin` may be null. */
char *double_bytes(uint64_t address, size_t len, enum origin *origin);

/* streams.c */
/* Takes over `work`, which came from malloc, and runs it when the stream is next synchronised. */
int double_enqueue(void *stream, int (*run)(void *work), void *work);
int cuStreamSynchronize(void *stream);
int cuCtxSynchronize(void);
