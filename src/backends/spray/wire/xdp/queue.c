/* Opens a worker's AF_XDP socket. The kernel gives a queue to one UMEM, so it takes a free one. */
#include "backends/spray/wire/xdp/xdp.h"

#include "sys/fork.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define UMEM_BYTES ((RX_FRAMES + TX_FRAMES) * FRAME_BYTES)
#define FILL_RING_SIZE (2 * RX_RING_SIZE)
#define RELEASE_NS SECOND /* the kernel frees a queue some time after its socket has closed */
#define RETRY_NS (2 * MILLISECOND)

bool xdp_ask_interface(const struct spray_port *port, const char *name, unsigned long request,
                       struct ifreq *answer)
{
    snprintf(answer->ifr_name, sizeof answer->ifr_name, "%s", name);
    return ioctl(port->udp->route_fds[0], request, answer) == 0;
}

static unsigned count_queues(const struct xdp_queue *queue)
{
    struct ethtool_channels channels = {.cmd = ETHTOOL_GCHANNELS};
    xdp_ask_interface(queue->port, queue->program->name, SIOCETHTOOL,
                      &(struct ifreq){.ifr_data = (void *)&channels});
    uint64_t both_ways = channels.combined_count + min_u64(channels.rx_count, channels.tx_count);
    return (unsigned)min_u64(max_u64(both_ways, 1), MAX_QUEUES);
}

/* A ring's mapping would keep the socket open in a child, and so the queue taken. */
static void uninherit_ring(void *producer, void *entries, size_t bytes)
{
    char *start = (char *)producer - (uintptr_t)producer % (size_t)sysconf(_SC_PAGESIZE);
    madvise(start, (size_t)((char *)entries + bytes - start), MADV_DONTFORK);
}
#define UNINHERIT_RING(of, entry)                                                                  \
    uninherit_ring((of).producer, (of).ring, (of).size * sizeof(entry))

static kvf_status open_umem(struct xdp_queue *queue)
{
    const struct xsk_umem_config config = {
        .fill_size = FILL_RING_SIZE, .comp_size = TX_FRAMES, .frame_size = FRAME_BYTES};
    queue->frames = map_uninherited(-1, UMEM_BYTES);
    if (!queue->frames)
        return FAIL_NO_MEMORY("its frames");
    hold_forks();
    int error = -libxdp.xsk_umem__create(&queue->umem, queue->frames, UMEM_BYTES, &queue->fill,
                                         &queue->completion, &config);
    if (!error) {
        queue->watch.fd = uninherit(libxdp.xsk_umem__fd(queue->umem));
        UNINHERIT_RING(queue->fill, uint64_t);
        UNINHERIT_RING(queue->completion, uint64_t);
    }
    release_forks();
    if (error == ENOBUFS)
        return KVF_FAIL(KVF_ERR_BACKEND, "each worker locks %zu MiB for it; raise `ulimit -l`",
                        UMEM_BYTES / MIB);
    if (error)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot register its frames: %s", errno_text(error));

    uint32_t at = 0;
    xsk_ring_prod__reserve(&queue->fill, RX_FRAMES, &at);
    for (uint32_t i = 0; i < RX_FRAMES; i++)
        *xsk_ring_prod__fill_addr(&queue->fill, at + i) = i * FRAME_BYTES;
    xsk_ring_prod__submit(&queue->fill, RX_FRAMES);
    for (; queue->spare_count < TX_FRAMES; queue->spare_count++)
        queue->spare[queue->spare_count] = (RX_FRAMES + queue->spare_count) * FRAME_BYTES;
    return KVF_OK;
}

/* Returns an errno value. Unless it is told to copy, the kernel tries zero-copy first. */
static int bind_socket(struct xdp_queue *queue, bool is_multi_buffer)
{
    const struct xsk_socket_config config = {
        .rx_size = RX_RING_SIZE,
        .tx_size = TX_FRAMES,
        .libxdp_flags = XSK_LIBXDP_FLAGS__INHIBIT_PROG_LOAD,
        .bind_flags = XDP_USE_NEED_WAKEUP | (queue->program->is_generic ? XDP_COPY : 0) |
                      (is_multi_buffer ? XDP_USE_SG : 0)};
    queue->max_packet =
        (is_multi_buffer ? MAX_FRAMES_PER_PACKET : 1) * FRAME_ROOM - MAX_HEADER_BYTES;
    hold_forks();
    int error = -libxdp.xsk_socket__create(&queue->socket, queue->program->name, queue->id,
                                           queue->umem, &queue->rx, &queue->tx, &config);
    if (!error) {
        UNINHERIT_RING(queue->rx, struct xdp_desc);
        UNINHERIT_RING(queue->tx, struct xdp_desc);
    }
    release_forks();
    return error;
}

static int bind_when_released(struct xdp_queue *queue, uint64_t deadline_ns)
{
    struct ifreq link = {0};
    xdp_ask_interface(queue->port, queue->program->name, SIOCGIFMTU, &link);
    bool is_multi_buffer = link.ifr_mtu + IP_AT > FRAME_ROOM;
    for (;;) {
        int error = bind_socket(queue, is_multi_buffer);
        if (error == EINVAL && is_multi_buffer)
            is_multi_buffer = false; /* it came with Linux 6.6 */
        else if (error == EBUSY && clock_ns() < deadline_ns &&
                 !xdp_program_is_claimed(queue->program, queue->id))
            poll_until(NULL, 0, clock_ns() + RETRY_NS);
        else
            return error;
    }
}

static bool wake(struct kvf_watch *watch, uint32_t events)
{
    (void)watch, (void)events;
    return false; /* the port's next poll reads the ring */
}

/* The port decides which queue is tried first, so that a flow steering rule can be set ahead. */
kvf_status xdp_queue_open(struct xdp_queue *queue, uint16_t udp_port)
{
    queue->watch = (struct kvf_watch){.handle = wake, .fd = -1};
    queue->backlog_since_ns = NEVER;
    queue->queue_count = count_queues(queue);
    kvf_status status = open_umem(queue);
    if (status)
        return status;
    uint64_t deadline_ns = clock_ns() + RELEASE_NS;
    int error = EBUSY;
    for (unsigned i = 0; error == EBUSY && i < queue->queue_count; i++) {
        queue->id = (udp_port + i) % queue->queue_count;
        error = bind_when_released(queue, deadline_ns);
    }
    if (error == EBUSY)
        return KVF_FAIL(KVF_ERR_BUSY,
                        "other workers have all its queues (%u); add some with `ethtool -L`, or "
                        "lower num_workers",
                        queue->queue_count);
    if (error)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot bind to its queue %u: %s", queue->id,
                        errno_text(error));
    struct xdp_options options = {0};
    getsockopt(queue->watch.fd, SOL_XDP, XDP_OPTIONS, &options, &(socklen_t){sizeof options});
    queue->is_zero_copy = options.flags & XDP_OPTIONS_ZEROCOPY;
    return kvf_port_watch(queue->port->host, &queue->watch, EPOLLIN);
}

void xdp_queue_close(struct xdp_queue *queue)
{
    kvf_port_watch(queue->port->host, &queue->watch, 0);
    if (queue->socket) {
        xdp_program_unclaim(queue->program, queue->id);
        libxdp.xsk_socket__delete(queue->socket);
    }
    libxdp.xsk_umem__delete(queue->umem);
    if (queue->frames)
        munmap(queue->frames, UMEM_BYTES);
}
