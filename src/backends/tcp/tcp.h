/* The TCP backend. A channel is several streams; the first carries the ordered and short frames. */
#ifndef KVF_TCP_TCP_H
#define KVF_TCP_TCP_H

#include "backends/tcp/lending.h"
#include "base/error.h"
#include "base/list.h"
#include "sys/interfaces.h"
#include "sys/listener.h"

/* With its table, just under four of the kernel's 64 KiB packets. Just over costs a tenth. */
#define TCP_PAYLOAD (240 * KIB)
#define TCP_WINDOW 32
#define MOST_STREAMS 17 /* the first, and the most that the option `streams` adds */
#define GREETING_BYTES 24
#define PREFIX_BYTES 4
#define MOST_LENDERS 4 /* of a port's channels, which bounds their memory */

/* A stream is a series of prefixes, each a u32. Its lower three bytes are the length of the frame
 * that follows, and its top byte is zero or one of these. */
enum {
    PREFIX_LENT = 0x40,     /* plus the number of the slot that the frame is in */
    PREFIX_RECEIPTS = 0x50, /* no frame; bit N says that the one in slot N has been read */
};
#define PREFIX_KIND_SHIFT 24

#define LONGEST_FRAME KVF_FRAME_BYTES(TCP_PAYLOAD)
/* A frame starts on the second cache line of its buffer or slot, behind its prefixes. */
#define FRAME_START CACHE_LINE
#define SHORT_FRAME_BYTES (16 * KIB)

struct tcp_backend {
    struct interfaces interfaces;
    unsigned streams;
    uint16_t first_port, last_port; /* 0: the kernel picks */
    uint64_t network;
};

struct tcp_port {
    const struct tcp_backend *backend;
    kvf_port *host;
    uint64_t token;
    struct writer card;
    size_t listener_count;
    struct listener listeners[MOST_ADDRESSES]; /* closed once its interface is excluded */
    union ip_address addresses[MOST_ADDRESSES];
    struct list channels;
    struct list strangers; /* accepted streams that have not said who they are */
    size_t stranger_count;

    /* Streams borrow buffers only while they need them, so the same few stay in the cache. */
    size_t spare_count;
    char *spare_buffers[8];

    struct tcp_channel *lenders[MOST_LENDERS];
    bool cannot_lend;
    struct stream *latest; /* to have brought a short frame; NULL once it is gone */
    unsigned reads_of_latest;
};

struct stream {
    struct kvf_watch watch;
    struct tcp_port *port;
    struct tcp_channel *channel; /* NULL for a stranger */

    /* During the handshake. */
    struct list node;
    struct address_pair pair;
    uint64_t deadline_ns;
    size_t greeting_length;
    char greeting[GREETING_BYTES];

    /* Afterwards. Without a buffer, `prefix` holds the `received` bytes. */
    char *in, *out;
    char prefix[PREFIX_BYTES];
    size_t received;
    const char *unsent; /* in `out`, or in a slot of the channel's */
    size_t to_send;
};

/* The search for an address that leads to the peer. */
struct dialer {
    struct address_pair pairs[2 * MOST_ADDRESSES];
    size_t count, tried;
    uint64_t next_try_ns;
    char failures[320];
};

struct tcp_channel {
    struct list node;
    struct tcp_port *port;
    kvf_link *link;
    bool inbound;
    uint64_t id, peer_token;
    struct dialer *dialer; /* NULL once the first stream is open */
    struct list handshakes;

    unsigned stream_count, turn;
    struct stream *streams[MOST_STREAMS];
    uint64_t break_at_ns; /* nonzero once a stream other than the first has ended */

    struct stream *filling;
    unsigned filling_slot; /* LENDING_SLOTS where the frame is in the stream's buffer */
    struct lender lender;
    struct stream *lending; /* the one whose unsent bytes are in a slot */
    unsigned large_frames;  /* since it last tried to open the lender */
    uint32_t receipts;      /* still to be sent */
};

/* handshake.c. `state` is a port, or for calls on a channel that channel. */
kvf_status tcp_connect(void *state, struct kvf_bytes address, kvf_link *link, void **channel_out);
void tcp_accepted(void *state, int fd);
void tcp_disconnect(void *state, bool abandon);
void tcp_tick(void *state, uint64_t now_ns);

/* stream.c */
kvf_status stream_begin_frames(struct stream *stream);
void stream_free(struct stream *stream);
char *stream_borrow_buffer(struct stream *stream); /* NULL once it has broken the link */
void port_return_buffer(struct tcp_port *port, char **buffer);
void stream_ended(struct stream *stream, bool while_reading, const char *why);
bool tcp_progress(void *state);

/* send.c */
void *tcp_frame_begin(void *state, size_t capacity, bool ordered);
void tcp_frame_send(void *state, size_t length);
bool stream_flush(struct stream *stream);
void channel_send_receipts(struct tcp_channel *channel);
void channel_stop_lending(struct tcp_channel *channel);

#endif
