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

int double_open(const char *name) {
    char path[PATH_MAX];
    return open(locate(path, name), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
}

static void announce_wait(void) {
    int file = double_open("waiting");
    dprintf(file, "%d\n", getpid());
    close(file);
}

void double_hang(void) {
    announce_wait();
    for (;;) pause();
}

void double_stall(const char *word) {
    if (double_fault(word)) announce_wait();
    while (double_fault(word)) usleep(2000);
}

void double_crash(void) {
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
}

static void change_tally(enum tally tally, int change, long at_least) {
    static const char *names[TALLIES] = {
        "allocations", "imports", "pinned", "buffers", "handles", "streams", "reads", "writes", "stream_calls",
        "most_stream_calls", "stream_flags", "mallocs", "ipc_opens", "registrations", "syncs", "polls", "contexts"};
    static long counts[TALLIES];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char name[32], text[1024], *end = text;
    pthread_mutex_lock(&lock);
    counts[tally] += change;
    if (counts[tally] < at_least) counts[tally] = at_least;
    for (int i = 0; i < TALLIES; i++) end += sprintf(end, "%s\"%s\": %ld", i ? ", " : "{", names[i], counts[i]);
    strcpy(end, "}\n");
    snprintf(name, sizeof name, "live.%d", getpid());
    publish(name, text);
    pthread_mutex_unlock(&lock);
}

void double_count(enum tally tally, int change) { change_tally(tally, change, LONG_MIN); }

void double_raise(enum tally tally, int at_least) { change_tally(tally, 0, at_least); }

int double_violation(int code, const char *rule) {
    char path[PATH_MAX];
    FILE *file = fopen(locate(path, "violations"), "ae");
    if (file) {
        fprintf(file, "%d: %s\n", getpid(), rule);
        fclose(file);
    }
    return code;
}
