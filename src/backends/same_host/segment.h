/* The memory that two processes share, and how one hands it to the other. It has no name, so it
 * is private to the two and goes when they do. */
#ifndef KVF_SAME_HOST_SEGMENT_H
#define KVF_SAME_HOST_SEGMENT_H

#include "backends/same_host/ring.h"

#include <sys/uio.h>

enum {
    WAKE_FOR_FRAMES = 1U << 0,
    WAKE_FOR_ROOM = 1U << 1
};

/* Index 0 belongs to the side that connected, and index 1 to the side that accepted. */
struct shared_segment {
    struct {
        _Alignas(2 * CACHE_LINE)
            atomic_uint wake_flags; /* what should wake this side, while it sleeps */
        atomic_bool has_left;       /* it disconnected, and did not just die */
        atomic_int cpu;             /* that it last sent a frame from */
    } sides[2];
    struct ring_memory rings[2]; /* written by that side */
};

/* Creates a segment and sends it over the socket. */
kvf_status segment_offer(int socket, struct shared_segment **segment_out);

/* Maps the segment that the peer offered. KVF_IN_PROGRESS: it has not arrived yet. */
kvf_status segment_take(int socket, struct shared_segment **segment_out);

void segment_unmap(struct shared_segment *segment);

/* Sends the descriptor with one byte, which the receiver may take for a doorbell. */
bool send_descriptor(int socket, int fd);

/* As recv(). A descriptor that came with the bytes replaces *fd. */
ssize_t receive_descriptor(int socket, struct iovec bytes, int *fd);

#endif
