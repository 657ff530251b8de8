/* Eight threads that store or load COUNT blocks of SIZE bytes, each a file in the directory kv. Prints its seconds.
 *
 *   blocks store DIR COUNT SIZE      as vLLM does: see that it is missing, write a draft with O_DIRECT, and rename that
 *   blocks load DIR COUNT SIZE       open with O_DIRECT, read and close
 *   blocks publish MOUNT COUNT SIZE  and
 *   blocks read MOUNT COUNT SIZE     the same by transfers, a batch of 32 blocks at a time on each thread
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 8, BATCH = 32, HUGE_PAGE = 2 << 20, COLLAPSE = 25 };

static const char *verb;
static long count, size;
static pthread_barrier_t start;

static void require(int condition, const char *what) {
    if (!condition) {
        perror(what);
        exit(1);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void store(long block, char *data) {
    char name[64], draft[64];
    sprintf(name, "kv/%ld.bin", block);
    sprintf(draft, "kv/%ld.tmp", block);
    require(access(name, F_OK) != 0, name);
    int file = open(draft, O_CREAT | O_EXCL | O_WRONLY | O_TRUNC | O_DIRECT, 0644);
    require(write(file, data, size) == size && close(file) == 0 && rename(draft, name) == 0, name);
}

static void load(long block, char *data) {
    char name[64];
    sprintf(name, "kv/%ld.bin", block);
    int file = open(name, O_RDONLY | O_DIRECT);
    require(read(file, data, size) == size && close(file) == 0, name);
}

static void call(int control, const char *lines, const char *expected) {
    char reply[1024] = "";
    require(write(control, lines, strlen(lines)) > 0 && read(control, reply, sizeof reply - 1) > 0, lines);
    require(strstr(reply, expected) != NULL, reply);
}

static void transfer(int control, long first) {
    char lines[BATCH * 100], expected[64], *end = lines + sprintf(lines, "batch\n");
    for (long index = 0; index < BATCH; index++)
        end += sprintf(end, "%s kv/%ld.bin buffer=1 at=%ld length=%ld\n", verb, first + index, index * size, size);
    sprintf(end, "end\n");
    sprintf(expected, " bytes=%ld ", BATCH * size);
    call(control, lines, expected);
}

static void *work(void *thread) {
    /* Every client has the same memory: a place for each block of a batch. */
    long length = (BATCH * size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    int memory = memfd_create("blocks", MFD_ALLOW_SEALING), control = -1;
    require(ftruncate(memory, length) == 0 && fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK) == 0, "memfd");
    char *buffer = aligned_alloc(HUGE_PAGE, length), line[64];
    require(mmap(buffer, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory, 0) == buffer, "mmap");
    memset(buffer, 1, length);
    madvise(buffer, length, COLLAPSE);
    if (strcmp(verb, "publish") == 0 || strcmp(verb, "read") == 0) {
        control = open(".spillfs/control", O_RDWR);
        sprintf(line, "register fd=%d\n", memory);
        call(control, line, "buffer=1");
    }
    void (*move)(long, char *) = strcmp(verb, "store") == 0 ? store : load;
    pthread_barrier_wait(&start);
    for (long first = (long)thread * BATCH; first < count; first += THREADS * BATCH) {
        if (control >= 0)
            transfer(control, first);
        for (long index = 0; control < 0 && index < BATCH; index++)
            move(first + index, buffer + index * size);
    }
    return NULL;
}

int main(int given, char **arguments) {
    require(given == 5 && chdir(arguments[2]) == 0, "usage: blocks store|load|publish|read DIR COUNT SIZE");
    verb = arguments[1], count = atol(arguments[3]), size = atol(arguments[4]);
    require(count % (THREADS * BATCH) == 0, "COUNT is a multiple of 256");
    pthread_t threads[THREADS];
    pthread_barrier_init(&start, NULL, THREADS + 1);
    for (long thread = 0; thread < THREADS; thread++)
        pthread_create(&threads[thread], NULL, work, (void *)thread);
    pthread_barrier_wait(&start);
    double started = now();
    for (int thread = 0; thread < THREADS; thread++)
        pthread_join(threads[thread], NULL);
    printf("%f\n", now() - started);
}
