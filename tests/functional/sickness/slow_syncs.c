// For LD_PRELOAD. While the file named by SLOW_WHILE exists, each sync takes 1 to 4 s, SQLite's too.

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int slow_sync(long call, int descriptor) {
    static const int lengths_ms[] = {2000, 4000, 1000, 3000};
    static atomic_uint count;
    if (access(getenv("SLOW_WHILE"), F_OK) == 0)
        usleep(1000 * lengths_ms[count++ % 4]);
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return slow_sync(SYS_fsync, descriptor); }

int fdatasync(int descriptor) { return slow_sync(SYS_fdatasync, descriptor); }
