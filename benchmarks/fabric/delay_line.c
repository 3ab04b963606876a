/* A long cable, for kernels without netem: delay_line MICROSECONDS NAME NAME
 *
 * Makes two TUN devices, prints a line, and passes each packet from one to the other after the
 * delay, until its input ends. The devices may be moved to other namespaces. They take whole
 * batches of TCP segments, so one system call moves 64 KiB. */
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define SECOND UINT64_C(1000000000)
#define MAX_PACKET_BYTES ((size_t)65 << 10)
#define RING_BYTES ((size_t)64 << 20) /* 10 ms at 50 Gbit/s */
#define BATCH 16

struct packet {
    uint64_t due_ns;
    size_t length;
    char data[];
};

/* One direction. The offsets only rise. */
struct line {
    int from, to;
    char *ring;
    size_t head, tail;
};

static void die(const char *what)
{
    perror(what);
    exit(1);
}

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static int open_tun(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) ||
        ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6))
        die("cannot make a TUN device");
    return fd;
}

/* The last packet of a lap runs over into the spare room behind the ring. */
static struct packet *packet_at(const struct line *line, size_t offset)
{
    return (struct packet *)(line->ring + offset % RING_BYTES);
}

static size_t footprint(const struct packet *packet)
{
    return (sizeof *packet + packet->length + 63) / 64 * 64;
}

static int has_room(const struct line *line)
{
    return line->tail - line->head + 2 * MAX_PACKET_BYTES <= RING_BYTES;
}

static void take_in(struct line *line, uint64_t delay_ns)
{
    for (int i = 0; i < BATCH && has_room(line); i++) {
        struct packet *packet = packet_at(line, line->tail);
        ssize_t length = read(line->from, packet->data, MAX_PACKET_BYTES);
        if (length <= 0)
            return;
        packet->due_ns = now_ns() + delay_ns;
        packet->length = (size_t)length;
        line->tail += footprint(packet);
    }
}

/* Returns when the next packet is due. A device that is down loses its packets, as a NIC would. */
static uint64_t pass_on(struct line *line)
{
    for (int i = 0; line->head != line->tail; i++) {
        const struct packet *packet = packet_at(line, line->head);
        if (i == BATCH || packet->due_ns > now_ns())
            return packet->due_ns;
        if (write(line->to, packet->data, packet->length) < 0 && errno != EIO)
            die("cannot pass a packet on");
        line->head += footprint(packet);
    }
    return now_ns() + SECOND;
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fputs("usage: delay_line MICROSECONDS NAME NAME\n", stderr);
        return 2;
    }
    uint64_t delay_ns = 1000 * strtoull(argv[1], NULL, 10);
    int ends[] = {open_tun(argv[2]), open_tun(argv[3])};
    static char rings[2][RING_BYTES + 2 * MAX_PACKET_BYTES] __attribute__((aligned(64)));
    struct line lines[] = {{ends[0], ends[1], rings[0], 0, 0}, {ends[1], ends[0], rings[1], 0, 0}};
    puts("ready");
    fflush(stdout);

    struct pollfd fds[] = {{.fd = ends[0]}, {.fd = ends[1]}, {STDIN_FILENO, POLLIN, 0}};
    while (!fds[2].revents) {
        uint64_t due_ns = UINT64_MAX;
        for (size_t i = 0; i < 2; i++) {
            if (fds[i].revents)
                take_in(&lines[i], delay_ns);
            uint64_t next_ns = pass_on(&lines[i]);
            due_ns = next_ns < due_ns ? next_ns : due_ns;
            fds[i].events = has_room(&lines[i]) ? POLLIN : 0;
        }
        uint64_t now = now_ns();
        uint64_t wait_ns = due_ns > now ? due_ns - now : 0;
        struct timespec timeout = {(time_t)(wait_ns / SECOND), (long)(wait_ns % SECOND)};
        if (ppoll(fds, 3, &timeout, NULL) < 0 && errno != EINTR)
            die("ppoll");
    }
    return 0;
}
