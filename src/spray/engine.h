/* What the engine's own files share. */
#ifndef KVF_SPRAY_ENGINE_H
#define KVF_SPRAY_ENGINE_H

#include "base/backoff.h"
#include "spray/spray.h"

#define MAX_SENT_PACKETS 2048 /* the span of unresolved packet numbers */
#define MAX_OPEN_MESSAGES 128 /* the span of unacknowledged message ids */
#define CELL 16               /* messages are cut at multiples of this */
#define ARRIVAL_WORDS 64
#define MAX_RTT_SAMPLES 32
#define MEDIAN_OF 7
#define BURSTS_PER_WINDOW 8
#define MAX_RECYCLED_PATHS 64
#define MS UINT64_C(1000000)

/* ---- host.c ---- */

struct buffer_pool {
    struct list spare;
    unsigned count;
};

/* Estimates the receive rate from all senders, over rounds of a few packets. */
struct meter {
    uint64_t round, started_ns, last_ns, bytes;
    unsigned packets, senders, senders_before;
    struct spray_rx_stats rx;
};

struct spray_host {
    struct buffer_pool pools[2]; /* short and long */
    struct meter meter;
    struct list credit_queue; /* connections whose senders lack credit, round robin */
    uint64_t next_grant_ns;
    struct list active_senders; /* connections that may have unread packets, oldest first */
    unsigned active_sender_count;
};

/* Message buffers start on a cache line, and have this much room for bookkeeping. */
#define BUFFER_OVERHEAD 2560
void *buffer_get(struct spray_host *host, size_t message_length);
void buffer_put(struct spray_host *host, void *buffer, size_t message_length);

void meter_count(struct spray_conn *conn, uint32_t bytes, uint64_t arrived_ns);
unsigned meter_senders(const struct meter *meter);
void active_sender_touch(struct spray_conn *conn, uint64_t arrived_ns, uint64_t now_ns);
void active_sender_remove(struct spray_conn *conn);
void credit_on_demand(struct spray_conn *conn, const struct data_header *header);

/* ---- rtt.c ---- */

struct windowed_min {
    uint64_t current, previous, since_ns;
};

struct rtt_stats {
    struct windowed_min min_rtt[2]; /* of short and of full-sized packets */
    uint64_t recent[MEDIAN_OF], count;
    uint64_t standing_queue; /* the least queueing delay while cwnd has been at its minimum */
    unsigned standing_samples;
    uint64_t newest_number, newest_rtt;
    double srtt, rttvar;
};

/* Returns the sample's queueing delay: its excess over min_rtt. */
uint64_t rtt_add_sample(struct spray_conn *conn, uint64_t number, uint64_t rtt, uint32_t bytes,
                        uint64_t now_ns);
void rtt_update_signals(struct spray_conn *conn, uint64_t now_ns);
/* The time threshold of loss detection. */
uint64_t rtt_loss_delay(const struct spray_conn *conn);
double queue_target(double min_rtt, double packet, double link_rate);

/* ---- paths.c ---- */

enum path_state {
    PATH_GOOD,
    PATH_SUSPECT, /* it lost a packet, and carries no data until a PING is acknowledged */
    PATH_PROBING,
    PATH_CLOSED
};

struct path {
    uint8_t state, loss_count, clean_run;
    bool fence_requested, changed;
    uint32_t queue_ns;     /* smoothed */
    uint64_t newest_acked; /* a path keeps order, so older packets have arrived or never will */
    uint64_t unfenced;     /* 0, or the newest RDMA write that was declared lost and may yet land */
    uint64_t unfenced_since_ns, ping_due_ns;
    struct path_traffic traffic;
};

struct steering {
    uint8_t recycled[MAX_RECYCLED_PATHS]; /* paths whose last packet met a short queue */
    uint64_t recycled_in, recycled_out;
    uint64_t draws, next_ping_ns;
    unsigned last, unfenced_count;
    uint8_t answered[2]; /* the last two that brought an ACK, and so work both ways */
};

static inline bool path_is_among(const uint64_t *paths, unsigned index)
{
    return !paths || (paths[index / 64] >> index % 64 & 1);
}

unsigned path_choose(struct spray_conn *conn, const uint64_t *preferred);
/* Returns the path for the PTO probe that follows `unanswered` others. */
unsigned path_for_probe(struct spray_conn *conn, unsigned unanswered);
void path_answered(struct spray_conn *conn, unsigned index);
/* Finds a suspect path whose PING is due. Returns false if there is none. */
bool path_take_due(struct spray_conn *conn, uint64_t now_ns, unsigned *path_out);
void path_sampled(struct spray_conn *conn, unsigned index, uint64_t rtt, uint64_t queue_ns,
                  bool has_data);
void path_delivered(struct spray_conn *conn, unsigned index, uint64_t number, bool is_ping);
void path_was_late(struct spray_conn *conn, unsigned index, uint64_t now_ns);
void path_lost(struct spray_conn *conn, unsigned index, bool is_ping, uint64_t now_ns);

/* ---- pmtud.c ---- */

struct pmtud {
    uint32_t pmtu;                     /* the largest size that is known to pass */
    uint32_t too_large;                /* the smallest that is known not to */
    uint32_t probe_size, probe_losses; /* probe_size is 0 once the search has ended */
    uint32_t interim_probe_size;       /* tried once while rwnd is below probe_size */
    bool is_wanted;                    /* some message has been too long for one packet */
    bool probe_in_flight;
    unsigned full_losses; /* since a packet of max_lost_length arrived */
    uint32_t max_lost_length;
    uint64_t retry_ns;
};

void pmtud_restart(struct spray_conn *conn, uint32_t known_size);
/* Returns the size of the probe to send now, or 0. */
uint32_t pmtud_next_probe(struct spray_conn *conn, uint64_t now_ns);
void pmtud_probe_ended(struct spray_conn *conn, uint32_t size, bool arrived);
void pmtud_data_ended(struct spray_conn *conn, uint32_t length, bool arrived);

/* ---- requests.c, sender.c and recovery.c ---- */

struct message {
    struct spray_send_request request;
    size_t length, capacity;
    uint64_t id;
    uint32_t order;
    bool ordered;
    uint8_t tag;
    _Alignas(CACHE_LINE) uint8_t data[];
};

enum sent_state {
    SENT_RESOLVED,
    SENT_IN_FLIGHT,
    SENT_LOST /* and not yet retransmitted */
};

/* One transmission. Each byte that is sent and unacknowledged belongs to exactly one. */
struct sent_packet {
    struct list node;
    struct spray_send_request *request; /* NULL for a PING, whose length is its padded size or 0 */
    uint64_t number, sent_ns;
    uint32_t offset, length;
    uint16_t block;
    uint8_t path, state;
    bool has_data, declared_lost;
};

struct sender {
    struct list short_messages, long_messages, writes; /* requests with unsent bytes */
    struct list awaiting_fence;                        /* acknowledged RDMA writes */
    bool write_went_last;
    struct message *draft, *messages[MAX_OPEN_MESSAGES];
    uint64_t next_message, open_requests;
    uint32_t next_order;
    uint64_t unsent_frame_bytes, backlog; /* backlog adds RDMA writes and retransmissions */

    struct list in_flight, lost;
    uint64_t next_number, bytes_in_flight, bytes_since_ack_request;
    uint64_t data_packets, retransmits;
    uint64_t last_sent_ns, last_header_ns, last_active_ns, cwnd_limited_until;
    uint64_t paced_ns, paced_bytes; /* the last packet's pacing slot, and its length */
    uint64_t pto_ns, last_probe;
    uint64_t host_delay_ns; /* how long the newest ACK and its packet lay unread */
    unsigned pto_count;
    bool is_idle; /* nothing to send since last_active_ns */

    uint64_t spent, granted, announced; /* running totals of credit */
    uint32_t rwnd;
    double reported_rate;
    struct spray_signals signals;
    struct spray_limits limits;
    _Alignas(8) char controller_state[CONTROLLER_STATE_BYTES];
    struct sent_packet sent_packets[MAX_SENT_PACKETS];
};

bool sender_next_burst(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst);

/* Returns NULL when no request has unsent bytes. */
struct spray_send_request *request_next(const struct sender *sender);
void request_on_ack(struct spray_conn *conn, struct spray_send_request *request, uint32_t bytes);
void requests_complete_writes(struct spray_conn *conn);
void requests_close(struct spray_conn *conn);

enum kvf_drop_reason recovery_on_ack(struct spray_conn *conn, const uint8_t *packet, size_t length,
                                     uint64_t arrived_ns, uint64_t now_ns);
void recovery_declare_lost(struct spray_conn *conn, struct sent_packet *sent, uint64_t now_ns);

/* ---- receiver.c and reassembly.c ---- */

struct timed_arrival {
    uint64_t number, at_ns;
};

struct receiver {
    uint64_t newest, newest_ack_eliciting;
    uint64_t arrived[ARRIVAL_WORDS];
    struct timed_arrival samples[MAX_RTT_SAMPLES];
    unsigned sample_count, path;
    bool ack_pending;

    uint64_t first_open; /* every message before it has been delivered */
    uint32_t next_order;
    struct reassembly *reassemblies[MAX_OPEN_MESSAGES];
    bool delivered[MAX_OPEN_MESSAGES];
    unsigned held; /* complete messages that wait for an earlier one */

    uint64_t round; /* the meter's last round that counted this sender */
    struct list active_node;
    uint64_t arrived_ns; /* of the newest packet */
    struct list credit_node;
    uint64_t demand, granted;
    uint32_t max_payload;
};

enum kvf_drop_reason receiver_on_packet(struct spray_conn *conn, struct prefix prefix,
                                        const uint8_t *packet, size_t length, uint64_t arrived_ns);
void receiver_write_ack(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst);
enum kvf_drop_reason reassembly_add(struct spray_conn *conn, const struct data_header *header,
                                    bool ordered, const uint8_t *payload, size_t length);
void reassemblies_close(struct spray_conn *conn);

struct spray_conn {
    struct spray_host *host;
    struct spray_config config;
    struct rtt_stats rtt;
    struct steering steering;
    struct pmtud pmtud;
    struct receiver receiver;
    struct sender sender;
    struct path paths[];
};

static inline uint32_t payload_of(uint32_t packet_size)
{
    return (packet_size - DATA_HEADER_BYTES) / CELL * CELL;
}

static inline uint32_t sender_burst_bytes(const struct spray_conn *conn)
{
    double share = min_double(conn->sender.limits.cwnd / BURSTS_PER_WINDOW, SPRAY_BURST_BYTES);
    return (uint32_t)max_double(share, conn->sender.signals.mss);
}

static inline struct sent_packet *sent_packet_at(struct sender *sender, uint64_t number)
{
    return &sender->sent_packets[number % MAX_SENT_PACKETS];
}

#endif
