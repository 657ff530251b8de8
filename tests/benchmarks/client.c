/* The benchmark's own clients, in C so that the client costs as little as it can. Each prints its seconds.
 *
 *   client files DIR COUNT        stat, open O_DIRECT, read 1 MiB and close, for DIR/0 to DIR/COUNT-1
 *   client tickets MOUNT COUNT    the same files by one zero-copy ticket each, waiting for every reply
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 1 << 20, HUGE_PAGE = 2 << 20, COLLAPSE = 25 };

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

static void call(int control, const char *line) {
    char reply[512];
    require(write(control, line, strlen(line)) > 0 && read(control, reply, sizeof reply) > 0 && reply[0] == 'o', line);
}

int main(int count, char **arguments) {
    require(count == 4 && chdir(arguments[2]) == 0, "usage: client files|tickets DIR COUNT");
    char line[128];
    /* Both clients read into the same kind of memory. */
    int memory = memfd_create("client", MFD_ALLOW_SEALING), control = -1;
    require(ftruncate(memory, HUGE_PAGE) == 0 && fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK) == 0, "memfd");
    char *buffer = aligned_alloc(HUGE_PAGE, HUGE_PAGE);
    require(mmap(buffer, HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory, 0) == buffer, "mmap");
    memset(buffer, 0, HUGE_PAGE);
    madvise(buffer, HUGE_PAGE, COLLAPSE);
    if (strcmp(arguments[1], "tickets") == 0) {
        control = open(".spillfs/control", O_RDWR);
        sprintf(line, "register fd=%d\n", memory);
        call(control, line);
    }
    double started = now();
    for (int index = 0; index < atoi(arguments[3]); index++) {
        struct stat status;
        sprintf(line, "%d", index);
        require(stat(line, &status) == 0, line);
        if (control >= 0) {
            sprintf(line, "read %d buffer=1 length=%d\n", index, SIZE);
            call(control, line);
        } else {
            int file = open(line, O_RDONLY | O_DIRECT);
            require(read(file, buffer, SIZE) == SIZE && close(file) == 0, line);
        }
    }
    printf("%f\n", now() - started);
}
