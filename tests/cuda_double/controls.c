/* The files through which a test steers and watches the double. */
#include "double.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static char *locate(char path[PATH_MAX], const char *name) {
    const char *directory = getenv("CUDA_DOUBLE_DIR");
    snprintf(path, PATH_MAX, "%s/%s", directory ? directory : "/nonexistent", name);
    return path;
}

/* Renames into place, so that a reader never sees half of it. */
static void publish(const char *name, const char *text) {
    char draft[32], from[PATH_MAX], to[PATH_MAX];
    snprintf(draft, sizeof draft, ".draft.%d", gettid());
    FILE *file = fopen(locate(from, draft), "we");
    if (!file) return;
    fputs(text, file);
    fclose(file);
    rename(from, locate(to, name));
}

static size_t slurp(const char *path, char *text, size_t room) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t len = read(file, text, room);
    close(file);
    return len < 0 ? 0 : len;
}

bool double_is_worker(void) {
    static const char argument[] = "\0gpu-worker";
    char command[PATH_MAX];
    return memmem(command, slurp("/proc/self/cmdline", command, sizeof command), argument, sizeof argument);
}

bool double_fault(const char *word) {
    char path[PATH_MAX], text[512] = "", *rest = text;
    slurp(locate(path, "fault"), text, sizeof text - 1);
    for (char *found; (found = strsep(&rest, " \t\r\n"));)
        if (!strcmp(found, word)) return true;
    return false;
}

static void announce_wait(void) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d\n", getpid());
    publish("waiting", pid);
}

void double_hang(void) {
    announce_wait();
    for (;;) pause();
}

void double_stall(void) {
    announce_wait();
    while (double_fault("stall")) usleep(2000);
}

void double_crash(void) {
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
}

void double_count(enum tally tally, int change) {
    static const char *names[TALLIES] = {"allocations", "imports", "pinned", "buffers",     "handles",
                                         "streams",     "reads",   "writes", "stream_calls"};
    static long counts[TALLIES];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char name[32], text[512], *end = text;
    pthread_mutex_lock(&lock);
    counts[tally] += change;
    for (int i = 0; i < TALLIES; i++) end += sprintf(end, "%s\"%s\": %ld", i ? ", " : "{", names[i], counts[i]);
    strcpy(end, "}\n");
    snprintf(name, sizeof name, "live.%d", getpid());
    publish(name, text);
    pthread_mutex_unlock(&lock);
}

int double_violation(int code, const char *rule) {
    char path[PATH_MAX];
    FILE *file = fopen(locate(path, "violations"), "ae");
    if (file) {
        fprintf(file, "%d: %s\n", getpid(), rule);
        fclose(file);
    }
    return code;
}
