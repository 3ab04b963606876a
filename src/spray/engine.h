/* What the engine's own files share. */
#ifndef KVF_SPRAY_ENGINE_H
#define KVF_SPRAY_ENGINE_H

#include "spray/spray.h"

#define FLIGHTS 2048 /* the span of packet numbers that may be unresolved */
#define MESSAGES 128 /* likewise, of messages */
#define CELL 16      /* messages are cut at multiples of this */
#define ARRIVAL_WORDS 64
#define MOST_SAMPLES 32
#define MEDIAN_OF 7
#define RECYCLED 64
#define MS UINT64_C(1000000)

/* ---- host.c ---- */

struct buffer_pool {
    struct list spare;
    unsigned count;
};

/* Measures what arrives from all senders, over rounds of a few packets. */
struct meter {
    uint64_t round, started_ns, last_ns, bytes;
    unsigned packets, senders, senders_before;
    struct spray_intake intake;
};

struct spray_host {
    struct buffer_pool pools[2]; /* short and long */
    struct meter meter;
    struct list wanting; /* connections whose senders lack credit, in turn */
    uint64_t next_grant_ns;
    struct list sharers; /* connections that may have packets waiting in the wire, oldest first */
    unsigned sharer_count;
};

/* Enough for any message, with its bookkeeping. A buffer starts on a cache line. */
#define BUFFER_OVERHEAD 2560
void *buffer_take(struct spray_host *host, size_t message_length);
void buffer_give_back(struct spray_host *host, void *buffer, size_t message_length);

void meter_count(struct spray_connection *connection, uint32_t bytes, uint64_t arrived_ns);
unsigned meter_senders(const struct meter *meter);
void sharer_note_arrival(struct spray_connection *connection, uint64_t arrived_ns, uint64_t now_ns);
void sharer_leave(struct spray_connection *connection);
void credit_note_demand(struct spray_connection *connection, const struct data_header *header);

/* ---- delay.c ---- */

struct rolling_minimum {
    uint64_t current, previous, since_ns;
};

struct delays {
    struct rolling_minimum bases[2]; /* of short and of full packets */
    uint64_t recent[MEDIAN_OF], count;
    uint64_t standing_queue; /* the least of a run of samples that came with the sender throttled */
    unsigned standing_samples;
    uint64_t newest_number, newest_round_trip;
    double typical, deviation; /* of the round trip */
};

/* Returns the part of the round trip that was spent in queues. */
uint64_t delay_add(struct spray_connection *connection, uint64_t number, uint64_t round_trip,
                   uint32_t bytes, uint64_t now_ns);
void delay_refresh_signals(struct spray_connection *connection, uint64_t now_ns);
/* A packet that takes longer than this counts as lost. */
uint64_t delay_limit(const struct spray_connection *connection);
double queue_target(double base, double packet, double link_rate);

/* ---- paths.c ---- */

enum path_state {
    PATH_GOOD,
    PATH_DOUBTED, /* it lost a packet, and carries no data until a ping has come through */
    PATH_PINGED,
    PATH_CLOSED
};

struct path {
    uint8_t state, strikes, clean_run;
    bool fence_asked, changed;
    uint32_t queue_ns;     /* smoothed */
    uint64_t newest_acked; /* a path keeps order, so older packets have arrived or never will */
    uint64_t unfenced;     /* 0, or the newest placed packet that was given up and may yet land */
    uint64_t unfenced_since_ns, ping_due_ns;
    struct path_traffic traffic;
};

struct steering {
    struct path *paths;
    uint8_t recycled[RECYCLED]; /* paths whose last packet came through promptly */
    uint64_t recycled_in, recycled_out;
    uint64_t draws, next_ping_ns;
    unsigned last, unfenced_count;
    uint8_t answered[2]; /* the last two that brought acknowledgements, and so work both ways */
};

unsigned path_choose(struct spray_connection *connection);
/* Any open path, and a different one each time. */
unsigned path_rotate(struct spray_connection *connection);
/* For the ping that follows `unanswered` others. */
unsigned path_for_probe(struct spray_connection *connection, unsigned unanswered);
void path_answered(struct spray_connection *connection, unsigned index);
/* Returns false when no doubted path is due for its ping. */
bool path_take_due(struct spray_connection *connection, uint64_t now_ns, unsigned *path_out);
void path_sampled(struct spray_connection *connection, unsigned index, uint64_t round_trip,
                  uint64_t queue_ns, bool carried_data);
void path_delivered(struct spray_connection *connection, unsigned index, uint64_t number,
                    bool is_ping);
void path_was_late(struct spray_connection *connection, unsigned index, uint64_t now_ns);
void path_lost(struct spray_connection *connection, unsigned index, bool is_ping, uint64_t now_ns);

/* ---- sizing.c ---- */

struct sizing {
    uint32_t size;           /* known to pass */
    uint32_t too_large;      /* the least that is known not to */
    uint32_t trying, misses; /* of the probe under way, if any */
    uint32_t stopgap;        /* tried in its place, while the receiver had no room for it */
    bool is_wanted;          /* some message has been too long for one packet */
    bool probe_is_out;
    unsigned full_losses; /* since a packet as long as theirs arrived */
    uint32_t longest_lost;
    uint64_t retry_ns;
};

void sizing_restart(struct spray_connection *connection, uint32_t known_size);
/* The size of the probe to send now, or 0. */
uint32_t sizing_next_probe(struct spray_connection *connection, uint64_t now_ns);
void sizing_probe_ended(struct spray_connection *connection, uint32_t size, bool arrived);
void sizing_data_ended(struct spray_connection *connection, uint32_t length, bool arrived);

/* ---- parcels.c, sender.c and recovery.c ---- */

struct message {
    struct spray_parcel parcel;
    size_t length, capacity;
    uint64_t id;
    uint32_t order;
    bool ordered;
    uint8_t tag;
    _Alignas(CACHE_LINE) uint8_t data[];
};

enum flight_state {
    FLIGHT_RESOLVED,
    FLIGHT_OUT,
    FLIGHT_LOST /* and still to be sent again */
};

/* One packet's journey. Each unconfirmed byte that has been sent belongs to exactly one. */
struct flight {
    struct list node;
    struct spray_parcel *parcel; /* NULL for a ping, whose length is its padded size or zero */
    uint64_t number, sent_ns;
    uint32_t offset, length;
    uint16_t block;
    uint8_t path, state;
    bool carried_data, was_given_up;
};

struct sender {
    struct list express, bulk, placements; /* with bytes that have never been sent */
    struct list settling;                  /* placements that wait for a fence */
    bool placement_goes_next;
    struct message *draft, *messages[MESSAGES];
    uint64_t next_message, open_parcels;
    uint32_t next_order;
    uint64_t unsent_frame_bytes, backlog; /* the second with placements and resends */

    struct list out, lost;
    uint64_t next_number, bytes_out, bytes_unasked;
    uint64_t last_sent_ns, last_header_ns, last_active_ns, held_back_until;
    uint64_t paced_ns, paced_bytes; /* the last packet's turn, and its length */
    uint64_t probe_due_ns, last_probe;
    uint64_t reading_ns; /* how long the newest answer and its packet lay unread, on both hosts */
    unsigned probes;
    bool is_resting; /* nothing has been left to send since last_active_ns */

    uint64_t spent, granted, announced; /* running totals of credit */
    uint32_t room;
    double reported_rate;
    struct spray_signals signals;
    struct spray_limits limits;
    _Alignas(8) char controller_state[CONTROLLER_STATE_BYTES];
    struct flight flights[FLIGHTS];
};

bool sender_next_burst(struct spray_connection *connection, uint64_t now_ns,
                       struct spray_burst *burst);
uint64_t sender_deadline(const struct spray_connection *connection);
uint32_t sender_burst_bytes(const struct spray_connection *connection);

struct spray_parcel *parcel_next(struct sender *sender); /* NULL when all have been cut */
void parcel_confirm(struct spray_connection *connection, struct spray_parcel *parcel,
                    uint32_t bytes);
void parcels_settle(struct spray_connection *connection);
void parcels_close(struct spray_connection *connection);

enum drop_reason recovery_take_ack(struct spray_connection *connection, const uint8_t *packet,
                                   size_t length, uint64_t arrived_ns, uint64_t now_ns);
void recovery_give_up(struct spray_connection *connection, struct flight *flight, uint64_t now_ns);

/* ---- receiver.c and assembly.c ---- */

struct timed_arrival {
    uint64_t number, at_ns;
};

struct receiver {
    uint64_t newest, newest_asking;
    uint64_t arrived[ARRIVAL_WORDS];
    struct timed_arrival samples[MOST_SAMPLES];
    unsigned sample_count, path;
    bool owes_ack;

    uint64_t first_open; /* every message before it has been delivered */
    uint32_t next_order;
    struct assembly *assemblies[MESSAGES];
    bool delivered[MESSAGES];
    unsigned held; /* whole, and waiting for their turn */

    uint64_t round; /* the meter's last that counted this sender */
    struct list sharer_node;
    uint64_t arrived_ns; /* of the newest packet */
    struct list wanting_node;
    uint64_t wanted, granted;
    uint32_t packet; /* the longest seen */
};

enum drop_reason receiver_take(struct spray_connection *connection, struct prefix prefix,
                               const uint8_t *packet, size_t length, uint64_t arrived_ns);
void receiver_write_ack(struct spray_connection *connection, uint64_t now_ns,
                        struct spray_burst *burst);
enum drop_reason assembly_add(struct spray_connection *connection, const struct data_header *header,
                              bool ordered, const uint8_t *payload, size_t length);
void assemblies_close(struct spray_connection *connection);

struct spray_connection {
    struct spray_host *host;
    struct spray_config config;
    struct delays delays;
    struct steering steering;
    struct sizing sizing;
    struct receiver receiver;
    struct sender sender;
};

static inline uint32_t payload_of(uint32_t packet_size)
{
    return (packet_size - DATA_HEADER_BYTES) / CELL * CELL;
}

static inline struct flight *flight_numbered(struct sender *sender, uint64_t number)
{
    return &sender->flights[number % FLIGHTS];
}

#endif
