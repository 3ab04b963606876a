/* What the verbs wire's own files share. */
#ifndef KVF_BACKENDS_SPRAY_VERBS_HARDWARE_H
#define KVF_BACKENDS_SPRAY_VERBS_HARDWARE_H

#include "backends/spray/verbs/verbs.h"

#include <infiniband/verbs.h>

#define MOST_CARDS 8
#define SENDS_PER_CHANNEL 256 /* so that a few stuck peers cannot take all of a card's slots */
#define PAIR_BUCKETS 1024

/* ---- library.c: libibverbs is loaded on demand, so that hosts without it can use UDP ---- */

#define VERBS_CALLS(X)                                                                             \
    X(fork_init)                                                                                   \
    X(get_async_event)                                                                             \
    X(ack_async_event)                                                                             \
    X(event_type_str)                                                                              \
    X(get_device_list)                                                                             \
    X(free_device_list)                                                                            \
    X(open_device)                                                                                 \
    X(close_device)                                                                                \
    X(query_device)                                                                                \
    X(alloc_pd)                                                                                    \
    X(dealloc_pd)                                                                                  \
    X(reg_mr)                                                                                      \
    X(dereg_mr)                                                                                    \
    X(create_comp_channel)                                                                         \
    X(destroy_comp_channel)                                                                        \
    X(create_cq)                                                                                   \
    X(destroy_cq)                                                                                  \
    X(get_cq_event)                                                                                \
    X(ack_cq_events)                                                                               \
    X(create_srq)                                                                                  \
    X(destroy_srq)                                                                                 \
    X(create_qp)                                                                                   \
    X(modify_qp)                                                                                   \
    X(destroy_qp)

struct verbs_library {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it is a name. */
#define VERBS_CALL(name) __typeof__(ibv_##name) *name;
    VERBS_CALLS(VERBS_CALL)
#undef VERBS_CALL
    int (*query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *);
    __typeof__(_ibv_query_gid_ex) *query_gid;
    __typeof__(ibv_reg_dmabuf_mr) *reg_dmabuf_mr; /* NULL in an old library */
};

extern struct verbs_library ibv;
kvf_status verbs_load(void);
bool verbs_may_lock(size_t bytes);

/* ---- cards.c and memory.c: one set for each backend ---- */

struct card_address {
    union ibv_gid gid;
    uint16_t lid;
    uint8_t mtu; /* enum ibv_mtu */
};

static inline uint32_t mtu_bytes(uint64_t mtu)
{
    return 128U << max_u64(min_u64(mtu, IBV_MTU_4096), IBV_MTU_1024);
}

/* One active port of a device. */
struct card {
    char name[IBV_SYSFS_NAME_MAX];
    struct ibv_context *context;
    struct ibv_pd *domain;
    uint8_t port, gid_index;
    bool needs_global_route;
    struct card_address address;
};

struct cards {
    const struct spray_settings *settings;
    unsigned count;
    struct card entries[MOST_CARDS];
    char names[64];
    bool warned_of_staging;
    pthread_mutex_t lock; /* of the table, which workers read */
    struct id_table registrations;
};

/* Its key is u64 id, and then u32 remote key for each card. */
struct registration {
    uint64_t id, start, end;
    struct ibv_mr *regions[MOST_CARDS];
    uint32_t local_keys[MOST_CARDS];
    uint8_t key[8 + 4 * MOST_CARDS];
    atomic_bool revoked;
    atomic_uint references;
};

struct registration *registration_hold(struct cards *cards, uint64_t id); /* NULL: deregistered */
void registration_drop(struct registration *registration);

/* ---- queues.c and sending.c: one set for each worker ---- */

struct send_slot {
    struct list node;  /* among the free ones, or its pair's */
    struct pair *pair; /* NULL while free */
    struct transfer *transfer;
    uint64_t posted_ns;
    uint32_t uses; /* tells a completion from one of an earlier use */
};

struct card_queues {
    struct verbs_port *port;
    const struct card *card;
    struct kvf_watch watch;
    struct ibv_comp_channel *events;
    struct ibv_cq *completions;
    struct ibv_srq *receives;
    uint8_t *buffers; /* for sending, and then for receiving */
    struct ibv_mr *region;
    struct send_slot slots[VERBS_SLOTS];
    struct list free_slots;
    unsigned free_count;
    struct pair *pairs[PAIR_BUCKETS]; /* by number */
    /* A ring of completions that have been polled and not yet handled. */
    struct ibv_wc polled[4 * VERBS_SLOTS];
    uint64_t polled_in, polled_out;
};

struct verbs_port {
    struct spray_port *owner;
    unsigned count;
    struct card_queues queues[];
};

/* Keeps a pair's waiting completions from being credited to the next pair that gets its number. */
void queues_disown(struct card_queues *queues, uint32_t pair_number);
void slot_release(struct card_queues *queues, struct send_slot *slot);
void slot_complete(struct card_queues *queues, const struct ibv_wc *completion);
/* One of the wire's own packets, on some pair that works. */
void send_signal(struct spray_channel *channel, uint8_t kind, const void *body, size_t length);

/* ---- pairs.c, renewal.c and transfers.c: for each channel ---- */

enum pair_state {
    PAIR_CONNECTED,
    PAIR_DOOMED,   /* to be replaced, once the engine is not in the middle of a call */
    PAIR_RENEWING, /* until the peer has shut its old side and named a new one */
    PAIR_ABSENT,   /* one side has none to offer; it is tried again later */
};

struct pair {
    struct spray_channel *channel;
    struct card_queues *queues;
    struct ibv_qp *qp;
    struct pair *next_in_bucket;
    struct list sends;
    unsigned path;
    enum pair_state state;
    uint32_t generation, first_number;
};

struct card_outage {
    unsigned failures;
    uint64_t retry_ns;
};

/* A batch that we posted, or a READ of the peer's that we answer with writes. */
struct transfer {
    struct spray_parcel parcel;
    struct list node;
    struct kvf_direct_batch *batch; /* NULL for the peer's */
    uint64_t id;                    /* of a READ */
    struct registration *local;
    uint64_t remote_id;
    uint32_t remote_keys[MOST_CARDS];
    unsigned sends_out;
    bool is_confirmed, is_old;
    uint64_t local_addresses[KVF_MAX_DIRECT_BLOCKS], remote_addresses[KVF_MAX_DIRECT_BLOCKS];
    size_t lengths[KVF_MAX_DIRECT_BLOCKS];
};

struct verbs_channel {
    unsigned peer_card_count;
    struct card_address peer_cards[MOST_CARDS];
    unsigned sends_out, troubled; /* pairs that are not connected */
    bool has_doomed, is_halted;
    struct card_outage outages[MOST_CARDS][MOST_CARDS]; /* by our card and the peer's */

    struct list writes;  /* and flushes, in the order of posting */
    struct list unasked; /* READs that the peer has yet to be told of */
    struct list reads;   /* that it is answering */
    struct list serving; /* its READs */
    struct list served;  /* that it has yet to be told are done */
    struct list spare;
    unsigned peer_read_count;
    uint64_t last_read_id;

    unsigned pair_count;
    struct pair pairs[];
};

kvf_status pair_connect(struct pair *pair, uint32_t peer_number);
void pair_destroy(struct pair *pair); /* the card then neither reads nor writes for it */
void pair_replace(struct pair *pair); /* likewise; it is left without one if none can be made */
struct pair *pair_numbered(const struct card_queues *queues, uint32_t number);

bool pair_try_to_connect(struct pair *pair, uint32_t peer_number); /* or closes its path */
void pair_doom(struct pair *pair);
void renew_doomed_pairs(struct spray_channel *channel);

void transfer_settle(struct spray_channel *channel, struct transfer *transfer);
void transfers_check_keys(struct spray_channel *channel);
void transfers_take_dead_key(struct spray_channel *channel, uint64_t id);
void transfers_take_key_check(struct spray_channel *channel, struct reader *body);
void transfers_close(struct spray_channel *channel);
void end_for_deregistration(struct spray_channel *channel);

#endif
