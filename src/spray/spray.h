/* The multipath engine: reliable messages and RDMA writes, cut into packets and sprayed over many
 * paths.
 *
 * The engine has no sockets and no clock. Its caller passes in the time and the packets that
 * arrive, and sends the bursts that it returns. A host and its connections belong to one thread at
 * a time. */
#ifndef KVF_SPRAY_SPRAY_H
#define KVF_SPRAY_SPRAY_H

#include "base/list.h"
#include "base/traffic.h"
#include "spray/controller.h"
#include "spray/packet.h"

#define SPRAY_NEVER UINT64_MAX
#define SPRAY_MAX_PATHS 256
#define SPRAY_MAX_MESSAGE_BYTES KVF_FRAME_BYTES(KVF_MAX_PAYLOAD)
#define SPRAY_BURST_PACKETS 48
#define SPRAY_BURST_BYTES 65000 /* what one segmented UDP send can carry */

/* What the connections of one network port share: buffers, the receive rate, and credit. */
struct spray_host;
struct spray_conn;

/* A message, or a batch of blocks that the wire moves by RDMA write. */
struct spray_send_request {
    const size_t *lengths; /* of the blocks: each above zero and below 4 GiB */
    uint32_t block_count;
    /* NULL, or a bit for each path. The others are taken only while none of these is usable. */
    const uint64_t *preferred_paths;

    /* The engine's. */
    struct list node;
    bool is_write;
    uint32_t next_block, next_offset;
    uint64_t unacked_bytes;
    uint64_t unfenced_paths[SPRAY_MAX_PATHS / 64];
};

struct spray_packet {
    uint64_t number; /* 0 for an ACK */
    uint8_t *header;
    uint32_t header_length, length;
    const void *payload;

    /* Set for an RDMA write, which has no header or payload: it moves `length` bytes from that
     * offset of that block. */
    struct spray_send_request *write;
    uint32_t block, offset;
};

/* Packets for one path, all but the last of the same size. A burst is valid until the next call on
 * the connection. The wire may drop any packet, which is then retransmitted. */
struct spray_burst {
    unsigned path, count;
    struct spray_packet packets[SPRAY_BURST_PACKETS];
    uint8_t headers[SPRAY_BURST_PACKETS * DATA_HEADER_BYTES];
};

/* Callbacks. They may queue more to send, and must not close the connection. */
struct spray_events {
    void (*deliver)(void *owner, uint8_t tag, const void *message, size_t length);
    /* Every block has landed, and no late duplicate of one can land any more. */
    void (*write_done)(void *owner, struct spray_send_request *request);
    /* This path is silent, and RDMA writes that were declared lost may still land by it. The wire
     * must have the peer shut the path, and then call spray_path_fenced(). NULL without RDMA. */
    void (*fence)(void *owner, unsigned path);
};

struct spray_config {
    const struct spray_controller *controller;
    struct spray_events events;
    void *owner;
    uint64_t peer_id; /* begins each packet, so that the peer finds its side of the connection */
    uint64_t seed;
    unsigned paths;
    uint32_t base_pmtu;      /* a packet size, with the header, that every path carries */
    uint32_t max_pmtu;       /* the upper bound of path MTU discovery */
    uint32_t write_chunk;    /* bytes in one RDMA write; 0 on a wire without them */
    uint32_t receive_buffer; /* unread bytes that our wire can hold, for all senders */
};

struct spray_host *spray_host_open(void); /* NULL without memory */
void spray_host_close(struct spray_host *host);

/* Grants credit that is due. Returns the owner of the connection that must send it, or NULL. */
void *spray_host_grant(struct spray_host *host, uint64_t now_ns);
uint64_t spray_host_deadline(const struct spray_host *host);

struct spray_conn *spray_open(struct spray_host *host, const struct spray_config *config);
void spray_close(struct spray_conn *conn); /* drops unfinished RDMA writes */

/* Returns a buffer for a message, which may be left unused, or NULL while the send queue is full.
 * Ordered messages arrive in order among themselves. The tag is opaque to the engine. */
void *spray_message_begin(struct spray_conn *conn, size_t capacity);
void spray_message_send(struct spray_conn *conn, size_t length, bool ordered, uint8_t tag);
void spray_write(struct spray_conn *conn, struct spray_send_request *request);

/* Returns false when nothing may be sent before spray_deadline() or the next packet's arrival. */
bool spray_next_burst(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst);
uint64_t spray_deadline(const struct spray_conn *conn);
/* Whether the peer has acknowledged everything. */
bool spray_is_idle(const struct spray_conn *conn);

/* `arrived_ns` is when the packet reached this machine, as nearly as the wire knows. */
enum kvf_drop_reason spray_receive(struct spray_conn *conn, const uint8_t *packet, size_t length,
                                   uint64_t arrived_ns, uint64_t now_ns);
/* Reports an RDMA write that has landed. `number` is the low 32 bits of its packet number. */
void spray_receive_write(struct spray_conn *conn, unsigned path, uint32_t number, uint32_t length,
                         uint64_t arrived_ns);

void spray_set_max_pmtu(struct spray_conn *conn, uint32_t bytes);

/* Returns the open paths in turn. */
unsigned spray_path_rotate(struct spray_conn *conn);
/* A closed path gets no packets. A path is fenced once nothing sent on it so far can still land. */
void spray_path_set_open(struct spray_conn *conn, unsigned index, bool open);
void spray_path_fenced(struct spray_conn *conn, unsigned index);

void spray_read_stats(const struct spray_conn *conn, uint64_t now_ns,
                      struct kvf_channel_stats *stats);

/* Returns a path's metrics and resets its counters, or returns false if nothing has changed. */
bool spray_take_path_metrics(struct spray_conn *conn, unsigned index,
                             struct path_traffic *traffic_out);

#endif
