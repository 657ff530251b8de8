/* Preloaded, this gives cuFile an empty /proc/modules on kernels built without one. It opens the file both ways. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static FILE *open_with(const char *function, const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, function);
    return real(strcmp(path, "/proc/modules") ? path : "/dev/null", mode);
}

FILE *fopen(const char *path, const char *mode) { return open_with("fopen", path, mode); }

FILE *fopen64(const char *path, const char *mode) { return open_with("fopen64", path, mode); }
