/* A stand-in for libcuda and libcufile that works across processes and is strict where the real ones are.
 *
 * `build.sh OUT` makes OUT/cuda and OUT/cufile for LD_LIBRARY_PATH, and OUT/proc_modules.so for LD_PRELOAD.
 * Like the real cuFile, this one hangs without /proc/modules; the preload supplies an empty one.
 *
 * There are four devices, whose UUIDs are sixteen bytes of 0xa0 to 0xa3. A `gpu-worker` process sees them in reverse
 * order. What is queued on a stream runs only when something waits for it. Memory from cuMemAllocAsync cannot be
 * exported. A copy with pageable memory happens at the call.
 *
 * CUDA_DOUBLE_DIR names a directory, without which there is no device. In it:
 *
 *   live.PID     JSON, which outlives the process. What it holds now: allocations, imports, pinned ranges, and as
 *                registered with cuFile, buffers, handles and streams. What it has done: reads, writes, stream_calls,
 *                most_stream_calls (queued at once), stream_flags, mallocs, ipc_opens, registrations (of files),
 *                syncs (of a device or a stream, also implied ones), polls (of events), and contexts (a bit a device)
 *   violations   a line for each broken rule; absent if there were none
 *   waiting      a line with the pid for each call that has reached a hang or a stall
 *   fault        words that the test writes, read afresh at every call:
 *
 *     in a worker, when it transfers or copies:
 *       hang            never return            stall, stall-N  wait until the word is removed; on device N alone
 *       crash           die by SIGSEGV          device-fault    this and all later calls fail with 700
 *     in a worker, at cuInit:
 *       hang-init       never return            no-device       fail with 100
 *     when a context is made:
 *       exclusive       fail with 46 if another process has one on the device
 *       full            fail with 2, in a worker
 *     in any process:
 *       busy            the kernel of double_occupy does not end
 *       no-memory       cuMemAlloc fails        no-streams      cuStreamCreate fails, for want of memory too
 *       no-ipc          no handle can be opened no-stream-wait  cuStreamWaitValue32 is not supported
 *     in cuFileDriverOpen, which by default finds only compatibility mode:
 *       hang-open, crash-open, fail-open (5001)
 *       nvidia-fs, p2pdma   report that kind of GPUDirect
 *       nvme-p2p            report P2PDMA as cuFile 1.13 does
 *       old-cufile      compatibility mode cannot be forbidden
 *     in cuFile's reads and writes:
 *       short           move about half         eof             move nothing
 *       errno           -1, errno ENOSPC        code-in-errno   -1, errno 5017
 *       negated-code    -5030                   refuse-io       -5008
 *       half-way        write garbage, then -5030                corrupt   succeed with a wrong byte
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
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_PINNED = 712,
    NOT_PINNED = 713,
    NOT_SUPPORTED = 801,
};
enum { DEVICES = 4 };

#define TRY(call) \
    do { \
        int failure = (call); \
        if (failure) return failure; \
    } while (0)

/* controls.c */
enum tally {
    ALLOCATIONS, IMPORTS, PINNED, BUFFERS, HANDLES, STREAMS, READS, WRITES, STREAM_CALLS, MOST_STREAM_CALLS,
    STREAM_FLAGS, MALLOCS, IPC_OPENS, REGISTRATIONS, SYNCS, POLLS, CONTEXTS, TALLIES
};
int double_open(const char *name);
bool double_is_worker(void);
bool double_fault(const char *word);
void double_hang(void);
void double_stall(const char *word);
void double_crash(void);
void double_count(enum tally tally, int change);
void double_raise(enum tally tally, int at_least);
int double_violation(int code, const char *rule);

/* context.c */
int double_check_context(void);
int double_current_device(void);
int double_ordinal(int device);
void *double_context(int device);
/* Acts out hang, stall, crash and device-fault. */
int double_transfer_faults(void);

/* memory.c */
enum origin { PLAIN, POOLED, IMPORTED };
/* Where the CPU finds a device range, or null if it is not inside one allocation. `origin` may be null. */
char *double_bytes(uint64_t address, size_t len, enum origin *origin);
bool double_is_pinned(const void *start, size_t len);

/* streams.c */
/* Takes over `work`, which came from malloc, and runs it when something waits for it. */
int double_enqueue(void *stream, int (*run)(void *work), void *work);
/* Queues a kernel that runs for as long as the fault `busy` is set. */
int double_occupy(void *stream);
int cuStreamSynchronize(void *stream);
int cuCtxSynchronize(void);
