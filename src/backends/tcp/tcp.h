/* The TCP backend. A channel is several streams; the first carries the ordered and short frames. */
#ifndef KVF_TCP_TCP_H
#define KVF_TCP_TCP_H

#include "backends/builtin.h"
#include "backends/tcp/zerocopy.h"
#include "base/error.h"
#include "sys/clock.h"
#include "sys/listener.h"
#include "sys/port_range.h"

#include <netinet/tcp.h>
#include <pthread.h>

/* With its block table, a frame is just under four of the kernel's 64 KiB packets. Just over that
 * is a tenth slower. */
#define TCP_PAYLOAD (240 * KIB)
#define TCP_WINDOW 32
#define MAX_STREAMS 17 /* the first, and the most that the option `streams` adds */
#define MAX_SHORT_BYTES (2 * KVF_SHORT_FRAME_BYTES) /* longer frames are for bulk streams */
#define HELLO_BYTES 24
#define PREFIX_BYTES 4
#define PAUSE_NS MILLISECOND /* between two rounds; the kernel times packets no finer */
#define MAX_ZC_CHANNELS 4    /* on one port, to bound the memory of their slots */

/* A stream is a series of u32 prefixes. Each is the length of the frame that follows, or has one of
 * these kinds in its top byte, the generation of the slots in the next six bits, and that length in
 * the rest. */
enum {
    PREFIX_ZC = 0x40,          /* plus the number of the slot that the frame is in */
    PREFIX_COMPLETIONS = 0x50, /* no frame; bit N says that the one in slot N has been read */
};
#define PREFIX_KIND_SHIFT 24
#define PREFIX_GENERATION_SHIFT 18

#define MAX_FRAME_BYTES KVF_FRAME_BYTES(TCP_PAYLOAD)
/* A frame starts on the second cache line of its buffer or slot, behind its prefixes. */
#define FRAME_START CACHE_LINE

/* The sockets change only while a backend is added, under the owner's worker's lock. */
struct acceptor {
    unsigned references;      /* backends */
    struct tcp_port *owner;   /* NULL until a port has opened */
    struct listener listener; /* its pending connections are the streams that have sent no hello */
    pthread_mutex_t lock; /* for the guests and what is passed to them; none is taken under it */
    struct list guests;   /* the other ports */
};

struct tcp_backend {
    struct interfaces interfaces;
    unsigned streams;
    struct port_range range;
    struct advertised advertised;
    struct acceptor *acceptor;
    uint64_t network;
};

struct tcp_port {
    const struct tcp_backend *backend;
    kvf_port *host;
    uint64_t token;
    struct writer record;
    bool is_owner;             /* of the backend's acceptor; else the next three apply */
    struct list node;          /* among its guests */
    struct list passed;        /* streams whose hello names this port */
    struct kvf_watch doorbell; /* an eventfd that announces those */
    struct list channels;
    uint64_t idle_check_ns;
    uint64_t polled_ns, resumed_ns, pause_ns; /* the latest round; the end of the latest pause */
    uint64_t armed_ns;                        /* the latest round before the worker slept */

    /* Streams borrow buffers only while they need them, so the same few stay in the cache. */
    size_t spare_count;
    char *spare_buffers[8];

    unsigned zc_channels;
    bool zc_is_denied;
    struct stream *latest; /* the last stream that delivered a short frame, or NULL */
    unsigned reads_of_latest;
};

/* One way to the peer, from one of our NICs to one of its. */
struct path {
    struct address_pair pair;
    uint64_t retry_ns; /* no bulk stream tries it until then */
};

enum stream_role {
    STREAM_FIRST,
    STREAM_BULK,
    STREAM_PROBE, /* ends with the hellos */
};

#define STREAM_OF(list_node) CONTAINER_OF(list_node, struct stream, pending.node)

/* Where the frame goes that a stream is in the middle of. All zeros: to its buffer. */
struct arriving_frame {
    size_t start_bytes; /* in the buffer, once later ones have gone to registered memory */
    char *lent;         /* the library's memory for all of it */
    bool is_done;       /* the library has taken or refused it */
};

struct stream {
    struct kvf_watch watch;
    struct tcp_port *port;
    struct tcp_channel *channel; /* NULL while an accepted stream is pending */
    struct path *path;           /* NULL if it was accepted */
    enum stream_role role;
    bool is_spare;  /* it counts among the process's spare descriptors */
    bool has_ended; /* nothing more arrives */

    /* During the handshake. */
    struct pending_conn pending; /* in the listener's list, or in the channel's `handshakes` */
    uint64_t dialed_ns;
    size_t hello_length;
    char hello[HELLO_BYTES];

    /* After the handshake. The buffers are NULL while they would be empty. */
    char *in, *out;
    size_t received; /* from a prefix on. `in` has a gap for those that went elsewhere */
    struct arriving_frame arriving;
    char *unsent; /* in `out`, or in a slot of the channel's */
    size_t to_send;
    bool takes_slots;
};

/* The attempts to find a path that reaches the peer, among the channel's first `count`. */
struct dialer {
    enum stream_role role;
    size_t count, tried;
    uint64_t next_try_ns;
    char failures[320];
};

struct tcp_channel {
    struct list node;
    struct tcp_port *port;
    kvf_link *conn;
    bool inbound;
    uint64_t id, peer_token;
    struct path *paths; /* best first; NULL if inbound */
    size_t path_count;
    uint32_t rtt_us; /* of the first stream, before it had a queue */
    bool has_unequal_streams;
    struct dialer *dialer;                          /* or NULL */
    uint64_t dialed_ns;                             /* when the last one began */
    uint64_t review_ns;                             /* when a large frame next calls `open_bulk` */
    void (*open_bulk)(struct tcp_channel *channel); /* NULL if inbound */
    struct list handshakes;

    unsigned stream_count, open_count, turn; /* those after the open ones are closing */
    struct stream *streams[MAX_STREAMS];
    uint64_t break_at_ns; /* nonzero once a stream other than the first has ended */

    uint64_t resumed_ns; /* the port's, when its streams were last read */
    uint64_t closed_sent_packets, closed_retransmits;

    struct stream *filling;
    unsigned filling_slot; /* ZC_SLOTS where the frame is in the stream's buffer */
    struct zc_sender zc;
    struct stream *zc_stream; /* the stream whose unsent bytes are in a slot */
    unsigned large_frames;    /* since the last attempt to start zero-copy sends */
    uint32_t completions;     /* still to be sent; bit N: the peer's slot N */
    unsigned peer_generation; /* of those slots */
};

/* acceptor.c */
kvf_status acceptor_new(struct acceptor **acceptor_out);
void acceptor_drop(struct acceptor *acceptor);
kvf_status acceptor_join(struct tcp_port *port); /* leave even after a failure */
void acceptor_leave(struct tcp_port *port);
/* Gives an accepted stream to the guest with that token. Returns false if there is none. */
bool acceptor_pass_on(struct stream *stream, uint64_t token);

/* handshake.c. `state` is a port, or for calls on a channel that channel. */
kvf_status tcp_connect(void *state, struct kvf_bytes address, kvf_link *conn, void **channel_out);
bool tcp_accept(struct kvf_watch *watch, uint32_t events);
void stream_answer_hello(struct stream *stream); /* for an accepted one, whose hello is complete */
void tcp_disconnect(void *state, bool abandon);
/* KVF_ERR_BACKEND: this process lacks descriptors or memory, whatever the path. */
kvf_status channel_dial(struct tcp_channel *channel, struct path *path, enum stream_role role);
/* Tries the first `count` paths. failover_take_answer() follows if the peer answers on one. */
void channel_probe(struct tcp_channel *channel, size_t count);
bool handshakes_tick(struct tcp_channel *channel, uint64_t now_ns); /* true: call it again */

/* For a stream among a channel's `handshakes`. */
static inline bool stream_has_sent_hello(const struct stream *stream)
{
    return !(stream->watch.events & EPOLLOUT);
}

/* bulk.c */
void bulk_open(struct tcp_channel *channel);
kvf_status bulk_admit(struct stream *stream);
void bulk_dial_failed(struct tcp_channel *channel, struct path *path);
void bulk_balance(struct tcp_channel *channel, const struct stream *joined);

/* For each unordered frame that leaves or arrives. */
static inline void channel_note_frame(struct tcp_channel *channel, size_t length)
{
    if (length > MAX_SHORT_BYTES && channel->open_bulk &&
        kvf_port_now_ns(channel->port->host) >= channel->review_ns)
        channel->open_bulk(channel);
}

/* failover.c */
void tcp_overdue(void *state);
void failover_look_for_faster_path(struct tcp_channel *channel);
void failover_take_answer(struct tcp_channel *channel, const struct path *path);

/* channel.c */
struct stream *channel_choose_stream(struct tcp_channel *channel, size_t capacity, bool ordered);
void stream_ended(struct stream *stream, bool while_reading, const char *why);
void stream_close(struct stream *stream);
struct tcp_info socket_info(const struct stream *stream);
bool socket_is_drained(const struct stream *stream); /* the peer's kernel has all that was sent */
void channel_close_idle(struct tcp_channel *channel);

static inline bool stream_is_mid_frame(const struct stream *stream)
{
    return stream->received;
}

/* A frame that was begun before the peer's FIN must still be finished. */
static inline uint32_t stream_events(const struct stream *stream)
{
    return (stream->has_ended ? 0 : EPOLLIN) | (stream->to_send ? EPOLLOUT : 0);
}

/* stats.c */
void tcp_channel_stats(void *state, struct kvf_channel_stats *stats);
void stream_keep_counts(const struct stream *stream); /* before it closes */
void stream_count_wait(const struct stream *stream);  /* before the first read after a pause */

/* stream.c */
kvf_status stream_begin_frames(struct stream *stream);
void stream_free(struct pending_conn *pending);
char *stream_borrow_buffer(struct stream *stream); /* NULL: the connection has failed */
void port_return_buffer(struct tcp_port *port, char **buffer);
bool tcp_progress(void *state);

/* send.c */
void *tcp_frame_begin(void *state, size_t capacity, bool ordered);
void tcp_frame_send(void *state, size_t length);
void tcp_frame_sendv(void *state, size_t length, const struct iovec *parts, size_t count);
bool tcp_frame_send_from(void *state, const void *frame, size_t length);
bool stream_flush(struct stream *stream);
void channel_send_completions(struct tcp_channel *channel);
void channel_stop_zc(struct tcp_channel *channel);
/* Gives the slots back once they are idle. Returns whether it needs another tick. */
bool channel_tick_zc(struct tcp_channel *channel, uint64_t now_ns);

#endif
