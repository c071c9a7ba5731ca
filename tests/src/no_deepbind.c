// Valkey loads modules with RTLD_DEEPBIND, which binds them to libc's clock ahead of a preloaded
// one. This dlopen drops the flag.

#define _GNU_SOURCE
#include <dlfcn.h>

void *dlopen(const char *path, int flags) {
    void *(*next)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    // With -O2 this is a tail call, so the search path is still the caller's.
    return next(path, flags & ~RTLD_DEEPBIND);
}
