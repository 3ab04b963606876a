/* One agent of the chaos test. It is an initiator and a target to each of the others. */
#ifndef KVF_CHAOS_MEMBER_H
#define KVF_CHAOS_MEMBER_H

#include "board.h"
#include "contents.h"

/* The first half of a transient region is for reading, and the second for writing. */
#define TRANSIENT_BYTES (512 * KIB)
#define MAX_WORKERS 4

enum request_kind {
    WRITE_SLOT,
    READ_STATIC,
    READ_TRANSIENT,
    WRITE_TRANSIENT
};

/* One of our requests, and the buffer that it uses. */
struct request {
    struct area buffer;
    kvf_xfer *xfer; /* NULL while it rests */
    enum request_kind kind;
    size_t block, length;
    const unsigned char *data; /* what the target's side holds, before or after */
    struct slot_status claim;
    unsigned attempt, transient_serial, worker;
    unsigned stamp;
    struct trouble *hazard; /* that it has begun, or NULL */
    bool must_succeed, is_doomed, has_deadline, has_ended, is_beside_bulk;
    bool left_frames; /* an earlier attempt was released before it was fenced */
    uint64_t posted_ms, due_ms;
};

enum own_slot_phase {
    OWN_SLOT_RESTING,
    OWN_SLOT_OPEN,
    OWN_SLOT_WRITTEN
};

/* One of our slots. */
struct own_slot {
    struct area area;
    enum own_slot_phase phase;
    uint32_t offer_id;
    size_t touched;
    const char *closed_since;
    bool was_announced;
    uint64_t due_ms;
};

enum access {
    ACCESS_GRANTED,
    ACCESS_ENDING,
    ACCESS_REVOKED
};

struct notice {
    uint32_t incarnation, serial;
    uint32_t offer_id, attempt, length; /* of its WRITE; the offer_id is zero in a standalone one */
    uint32_t stamp;                     /* nonzero where the connection was known to work */
};

struct neighbour {
    unsigned index;
    char name[16];
    struct pool pool;

    unsigned record_version; /* zero until it has been added */
    struct record record;
    struct request requests[SLOTS];
    unsigned proven_stamps[MAX_WORKERS]; /* under which a request has succeeded */
    unsigned failing_stamp, failures;
    uint32_t notices_sent, messages_sent;

    struct own_slot own_slots[SLOTS];
    enum access access;
    uint64_t access_due_ms;
    struct notice last_message;
    uint64_t notices_seen[4096];
};

struct member {
    unsigned index, incarnation;
    struct setup setup;
    kvf_mem_type type;
    kvf_agent *agent;
    uint64_t random;
    struct pool static_region, transient;
    enum {
        TRANSIENT_ABSENT,
        TRANSIENT_OPEN,
        TRANSIENT_POISONED
    } transient_phase;
    uint64_t transient_due_ms;
    struct neighbour neighbours[MEMBERS - 1];
};

extern struct member me;

#define EACH_NEIGHBOUR(one)                                                                        \
    for (struct neighbour * (one) = me.neighbours; (one) < me.neighbours + MEMBERS - 1; (one)++)

static inline struct seat *my_seat(void)
{
    return &board->seats[me.index];
}

static inline uint64_t draw(uint64_t bound)
{
    return random_below(&me.random, bound);
}

/* A time that is so many pauses away, on average. */
static inline uint64_t after_pauses(uint64_t pauses)
{
    return awake_ms() + draw(2 * pauses * board->pause_ms + 1);
}

static inline const unsigned char *static_pattern(unsigned member, unsigned incarnation)
{
    return pattern(member, incarnation);
}

static inline const unsigned char *transient_pattern(unsigned member, unsigned serial)
{
    return pattern(MEMBERS + member, serial);
}

static inline const unsigned char *slot_pattern(uint32_t offer_id, unsigned attempt)
{
    return pattern(2 * MEMBERS + attempt, offer_id);
}

/* member.c */
int member_run(unsigned index);
void member_beat(void);
void member_publish(void);
_Noreturn void report_fault(const struct neighbour *other, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* initiator.c */
void initiator_open(struct neighbour *other);
void initiator_step(struct neighbour *other);
void initiator_close(struct neighbour *other); /* once the agent is closed */
void forget_and_meet_again(struct neighbour *other);

/* target.c */
void target_open(struct neighbour *other);
void target_step(struct neighbour *other);
void target_hear(struct neighbour *other, const struct notice *notice);

/* transient.c */
void transient_step(void);

/* messages.c */
void messages_send(struct neighbour *other);
void messages_receive(void);

/* sockets.c. These act on all of the process's sockets. */
void sockets_reset(bool local_ones_too);
void sockets_set_deaf(bool deaf);
/* Deafens one stream of a connection that we opened, if there is one. Returns whether it did. */
bool sockets_lose_stream(void);
bool sockets_stream_is_still_lost(void); /* false once it has been closed */
/* For a forked child. It allocates nothing. */
bool sockets_any_connected(void);

#endif
