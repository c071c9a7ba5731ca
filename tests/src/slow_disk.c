// A disk that does as the first letter of the file named by SLOW_DISK says: (s)talled, (f)ailing or
// (o)ut of space.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static char order(void) {
    char letter = 0;
    int file = open(getenv("SLOW_DISK"), O_RDONLY);
    if (file >= 0) {
        (void)!read(file, &letter, 1);
        close(file);
    }
    return letter;
}

int fdatasync(int file) {
    char letter;
    while ((letter = order()) == 's')
        usleep(1000);
    if (letter == 'f') {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_fdatasync, file);
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    if (order() == 'o') {
        errno = ENOSPC;
        return -1;
    }
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}
