/* The multipath engine: reliable messages, cut into packets and sprayed over many paths.
 *
 * It has no sockets and no clock. A wire hands it the time and the packets that arrive, and sends
 * the bursts that it gives back. A host and its connections belong to one thread at a time. */
#ifndef KVF_SPRAY_SPRAY_H
#define KVF_SPRAY_SPRAY_H

#include "base/list.h"
#include "base/traffic.h"
#include "spray/controller.h"
#include "spray/packet.h"

#define SPRAY_NEVER UINT64_MAX
#define SPRAY_MOST_PATHS 256
#define SPRAY_LONGEST_MESSAGE KVF_FRAME_BYTES(KVF_MAX_PAYLOAD)
#define SPRAY_BURST_PACKETS 48
#define SPRAY_BURST_BYTES 65000 /* what one segmented UDP send can carry */

/* One network port. Its connections share their buffers, and what it learns as a receiver. */
struct spray_host;
struct spray_connection;

/* Something to send: a message, or blocks that the wire places in the peer's memory itself. */
struct spray_parcel {
    const size_t *lengths; /* of the blocks: each above zero and below 4 GiB */
    uint32_t block_count;

    /* The engine's. */
    struct list node;
    bool is_placed;
    uint32_t next_block, next_offset;
    uint64_t unconfirmed;
    uint64_t unfenced_paths[SPRAY_MOST_PATHS / 64];
};

struct spray_packet {
    uint64_t number; /* 0 for an ACK */
    uint8_t *header;
    uint32_t header_length, length;
    const void *payload;

    /* Instead of header and payload: `length` bytes at that offset of that block. */
    struct spray_parcel *placed;
    uint32_t block, offset;
};

/* Packets for one path. All but the last have the same size. One that cannot be sent is a loss
 * like any other. It is valid until the next call on the connection. */
struct spray_burst {
    unsigned path, count;
    struct spray_packet packets[SPRAY_BURST_PACKETS];
    uint8_t headers[SPRAY_BURST_PACKETS * DATA_HEADER_BYTES];
};

/* These may queue more, and must not close the connection. */
struct spray_events {
    void (*deliver)(void *owner, uint8_t tag, const void *message, size_t length);
    /* Every block is in place, and no late copy of one can land any more. */
    void (*placed)(void *owner, struct spray_parcel *parcel);
    /* A silent path may still hold placed packets. The wire must have the peer shut it, and then
     * call spray_path_fenced(). */
    void (*fence)(void *owner, unsigned path);
};

struct spray_config {
    const struct spray_controller *controller;
    const struct spray_events *events;
    void *owner;
    uint64_t peer_id; /* begins each packet, so that the peer finds its side of the connection */
    uint64_t seed;
    unsigned paths;
    uint32_t safe_packet;    /* a size, with the header, that every path carries */
    uint32_t largest_packet; /* the engine finds out how much of this they carry */
    uint32_t placed_chunk;   /* 0 where the wire places nothing */
    uint32_t room;           /* bytes that our wire can hold for all senders until they are read */
};

struct spray_host *spray_host_open(void); /* NULL without memory */
void spray_host_close(struct spray_host *host);

/* Hands out the credit that is due. Returns a connection that now has something to send, or NULL.
 */
struct spray_connection *spray_host_grant(struct spray_host *host, uint64_t now_ns);
uint64_t spray_host_deadline(const struct spray_host *host);

struct spray_connection *spray_open(struct spray_host *host, const struct spray_config *config);
void spray_close(struct spray_connection *connection); /* forgets unfinished placements */
void *spray_owner(const struct spray_connection *connection);

/* Room for a message, or NULL while too much is waiting. The room may be left unused. Ordered
 * messages arrive in order among themselves. The tag is the caller's. */
void *spray_message_begin(struct spray_connection *connection, size_t capacity);
void spray_message_send(struct spray_connection *connection, size_t length, bool ordered,
                        uint8_t tag);
void spray_place(struct spray_connection *connection, struct spray_parcel *parcel);

/* Returns false when nothing may be sent before the deadline or the next arrival. */
bool spray_next_burst(struct spray_connection *connection, uint64_t now_ns,
                      struct spray_burst *burst);
uint64_t spray_deadline(const struct spray_connection *connection);
/* Whether the peer has confirmed everything. */
bool spray_is_idle(const struct spray_connection *connection);

/* `arrived_ns` is when the packet reached this machine, as nearly as the wire knows. */
enum drop_reason spray_receive(struct spray_connection *connection, const uint8_t *packet,
                               size_t length, uint64_t arrived_ns, uint64_t now_ns);
/* The wire has placed a packet, of whose number it knows the low bits. */
void spray_receive_placed(struct spray_connection *connection, unsigned path, uint32_t number,
                          uint32_t length, uint64_t arrived_ns);

void spray_set_largest_packet(struct spray_connection *connection, uint32_t bytes);

/* A closed path takes no packets. Fenced means that nothing sent on it so far can still land. */
void spray_path_set_open(struct spray_connection *connection, unsigned index, bool open);
void spray_path_fenced(struct spray_connection *connection, unsigned index);

/* What has happened on a path since the last call. Returns false where nothing has. */
bool spray_take_traffic(struct spray_connection *connection, unsigned index,
                        struct path_traffic *traffic_out);

#endif
