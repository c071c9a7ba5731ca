// An fdatasync that does as the file named by SLOW_DISK says: it waits while that starts with 's',
// and fails if it starts with 'f'.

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
