/* A member of one corosync process group, driven by lines of text. It is in C so as not to be the bottleneck.
 *
 * in    SIZE COUNT           sends so many messages, as fast as corosync takes them
 * out   members TIME COUNT   the group has changed
 *       sending TIME 0       a batch begins
 *       delivered TIME 0     the last message of anyone's batch has arrived
 *
 * TIME is CLOCK_MONOTONIC in seconds.
 */
#include <corosync/cpg.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static cpg_handle_t handle;
static struct pollfd waits[2] = {{.events = POLLIN}, {.fd = STDIN_FILENO, .events = POLLIN}};

static void tell(const char *what, size_t count) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("%s %ld.%09ld %zu\n", what, (long)now.tv_sec, now.tv_nsec, count);
    fflush(stdout);
}

static void delivered(cpg_handle_t h, const struct cpg_name *group, uint32_t node, uint32_t pid, void *message,
                      size_t size) {
    if (*(char *)message) tell("delivered", 0);
}

static void changed(cpg_handle_t h, const struct cpg_name *group, const struct cpg_address *members, size_t count,
                    const struct cpg_address *left, size_t left_count, const struct cpg_address *joined,
                    size_t joined_count) {
    tell("members", count);
}

static void dispatch(void) {
    cs_error_t result = cpg_dispatch(handle, CS_DISPATCH_ALL);
    if (result != CS_OK && result != CS_ERR_TRY_AGAIN) exit(1);
}

static void send_batch(size_t size, size_t count) {
    char *message = calloc(1, size);
    struct iovec piece = {message, size};
    tell("sending", 0);
    while (count > 0) {
        message[0] = count == 1;
        cs_error_t result = cpg_mcast_joined(handle, CPG_TYPE_AGREED, &piece, 1);
        if (result == CS_OK) count--;
        else if (result == CS_ERR_TRY_AGAIN) poll(waits, 1, 1);
        else exit(1);
        if (result != CS_OK || count % 64 == 0) dispatch();
    }
    free(message);
}

int main(void) {
    cpg_callbacks_t callbacks = {delivered, changed};
    struct cpg_name group = {5, "bench"};
    char line[64];
    size_t size, count;
    while (cpg_initialize(&handle, &callbacks) != CS_OK) usleep(5000);
    while (cpg_join(handle, &group) != CS_OK) usleep(5000);
    cpg_fd_get(handle, &waits[0].fd);
    setvbuf(stdin, NULL, _IONBF, 0);
    while (poll(waits, 2, -1) > 0) {
        if (waits[0].revents) dispatch();
        if (!waits[1].revents) continue;
        if (!fgets(line, sizeof line, stdin) || sscanf(line, "%zu %zu", &size, &count) != 2) return 0;
        send_batch(size, count);
    }
    return 1;
}
