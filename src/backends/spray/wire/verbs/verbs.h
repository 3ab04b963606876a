/* What the verbs wire's own files share. */
#ifndef KVF_BACKENDS_SPRAY_WIRE_VERBS_H
#define KVF_BACKENDS_SPRAY_WIRE_VERBS_H

#include "backends/spray/wire.h"
#include "sys/pci.h"

#include <infiniband/verbs.h>

#define MAX_NICS 32
#define MAX_CHANNEL_NICS 16 /* so that the offer fits one packet */
#define STANDBY_PERIOD 17   /* a prime, so that it takes paths from all of a peer's NICs alike */
#define NIC_KEY_BYTES 5
#define SENDS_PER_CHANNEL 256 /* so that a few stuck peers cannot take all of a NIC's slots */
#define QP_BUCKETS 1024
/* A SEND is one packet on the link. A longer one would hold an SRQ buffer while under way, and for
 * good if its QP were destroyed meanwhile. */
#define VERBS_PACKET (4 * KIB)
#define VERBS_BASE_PMTU KIB
#define VERBS_SLOTS 2048 /* send buffers for each worker and NIC, and as many receive buffers */
#define VERBS_BUFFER_BYTES (2 * VERBS_SLOTS * VERBS_PACKET)

enum {
    PACKET_REPLACE_QP = PACKET_FIRST_OF_WIRE,
    PACKET_CHECK_KEYS,
    PACKET_INVALID_KEY
};

extern const struct spray_wire_ops verbs_wire;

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
    X(reg_mr_iova2)                                                                                \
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

/* ---- devices.c ---- */

struct device_list {
    size_t count;
    struct ibv_device **devices;
    struct ibv_device **original; /* libibverbs's */
    bool is_forced;               /* UCCL_P2P_RDMA_DEV has chosen them */
};

/* `forced` is NULL, or the text of UCCL_P2P_RDMA_DEV. */
kvf_status devices_list(const char *forced, struct device_list *list);
void devices_free(struct device_list *list);
void devices_write_names(struct writer *lines);

/* ---- nics.c and memory.c: one set for each backend ---- */

struct nic_address {
    union ibv_gid gid;
    uint16_t lid;
    uint8_t lmc; /* the port has 2^lmc LIDs, from `lid` on */
    uint8_t mtu; /* enum ibv_mtu */
};

static inline uint32_t mtu_bytes(uint64_t mtu)
{
    return 128U << max_u64(min_u64(mtu, IBV_MTU_4096), IBV_MTU_1024);
}

/* One active port of a device. */
struct nic {
    char name[IBV_SYSFS_NAME_MAX];
    struct ibv_context *context;
    struct ibv_pd *pd;
    uint8_t port, gid_index;
    bool is_roce, needs_grh;
    /* For every registration: IBV_ACCESS_RELAXED_ORDERING or 0. It is safe, since only a completion
     * is ever taken as proof that data has landed, and that overtakes no earlier write. */
    unsigned ordering;
    struct nic_address address;
};

struct nics {
    unsigned count;
    struct nic entries[MAX_NICS];
    struct pci_location locations[MAX_NICS];
    uint32_t beside_gpus; /* a mask */
    bool uses_affinity, warned_of_staging;
    atomic_bool warned_of_distance;
    pthread_mutex_t lock; /* guards the rest, which workers read */
    struct id_table registrations;
    uint32_t near_gpus_in_use; /* a mask, for all GPUs that have had memory registered */
};

/* Its key in the metadata is u64 id, and then for each NIC u32 rkey and u8 enum pci_distance. */
struct registration {
    uint64_t id, start, end;
    uint32_t gpu_nics; /* a mask of those nearest its GPU; 0 for host memory */
    struct ibv_mr *mrs[MAX_NICS];
    uint32_t lkeys[MAX_NICS];
    uint8_t key[8 + NIC_KEY_BYTES * MAX_NICS];
    atomic_bool revoked;
    atomic_uint references;
};

/* `nic_keys` is a key without its id. */
static inline uint32_t key_rkey(const uint8_t *nic_keys, size_t nic)
{
    return load_u32(nic_keys + NIC_KEY_BYTES * nic);
}

static inline unsigned key_distance(const uint8_t *nic_keys, size_t nic)
{
    return nic_keys[NIC_KEY_BYTES * nic + 4];
}

static inline struct nics *nics_of(const struct spray_port *port)
{
    return port->backend->wire_state;
}

kvf_status nics_open(struct spray_backend *backend, const char **name);
void nics_close(struct spray_backend *backend);
void nics_report_events(struct spray_port *port);
kvf_status nics_register(struct spray_backend *backend, const struct kvf_memory *memory,
                         void **handle_out, struct kvf_bytes *key_out);
struct ibv_mr *nic_register(const struct nic *nic, void *address, size_t length, unsigned access);
void nics_deregister(struct spray_backend *backend, void *handle);
struct registration *registration_hold(struct nics *nics, uint64_t id); /* NULL: deregistered */
void registration_drop(struct registration *registration);

/* ---- affinity.c ---- */

/* The NICs that one side of a channel uses. */
struct nic_set {
    unsigned host_count; /* how many NICs its keys cover */
    unsigned count;
    bool has_standby;                  /* there are two, and the second gets only a few paths */
    uint8_t indices[MAX_CHANNEL_NICS]; /* among the host's */
    struct nic_address addresses[MAX_CHANNEL_NICS];
};

static inline unsigned nic_of_path(const struct nic_set *set, unsigned path)
{
    return set->has_standby ? path % STANDBY_PERIOD == 1 : path % set->count;
}

/* Sets the distances in the key. Later channels take the NICs nearest the memory's GPU. */
void affinity_add_memory(struct nics *nics, const struct kvf_memory *memory,
                         struct registration *registration);
void affinity_choose_nics(struct nics *nics, struct nic_set *set);
/* Finds the paths whose NICs are nearest the memory at both ends. */
void affinity_choose_paths(const struct spray_channel *channel, const struct registration *local,
                           const uint8_t *remote_nic_keys, uint64_t paths[SPRAY_MAX_PATHS / 64]);

/* ---- queues.c and send.c: one set for each worker ---- */

struct send_slot {
    struct list node;   /* in free_slots, or in its QP's sends */
    struct path_qp *qp; /* NULL while free */
    struct rma_op *op;
    uint64_t posted_ns;
    uint32_t uses; /* tells a completion from one of an earlier use */
};

/* A port's wire_state is an array of these, one for each NIC. Each is set up for its first QP. */
struct nic_queues {
    struct spray_port *port;
    const struct nic *nic;
    bool is_ready, warned_of_failure;
    struct kvf_watch watch;
    struct ibv_comp_channel *comp_channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    uint8_t *buffers; /* the send buffers, and then the receive buffers */
    struct ibv_mr *mr;
    struct send_slot slots[VERBS_SLOTS];
    struct list free_slots;
    unsigned free_count;
    struct path_qp *qps[QP_BUCKETS]; /* a hash table by QP number */
    /* A ring of completions that have been polled and not yet handled. */
    struct ibv_wc polled[4 * VERBS_SLOTS];
    uint64_t polled_in, polled_out;
};

kvf_status queues_open(struct spray_port *port);
kvf_status queues_set_up(struct nic_queues *queues);
void queues_close(struct spray_port *port);
bool queues_poll(struct spray_port *port, uint64_t now_ns);
bool queues_arm(struct spray_port *port);
/* Keeps a QP's unhandled completions from being credited to the next QP that gets its number. */
void queues_disown(struct nic_queues *queues, uint32_t qpn);

bool send_has_room(const struct spray_channel *channel);
void send_burst(struct spray_channel *channel, const struct spray_burst *burst);
void slot_release(struct nic_queues *queues, struct send_slot *slot);
void slot_complete(struct nic_queues *queues, const struct ibv_wc *wc);

/* ---- qp.c, qp_recovery.c and rma.c: for each channel ---- */

enum qp_state {
    QP_CONNECTED,
    QP_FAILED,    /* to be replaced, once no call of the engine's is running */
    QP_REPLACING, /* until the peer has destroyed its old QP and named a new one */
    QP_DOWN,      /* one side could not create or connect it; it is retried with backoff */
};

struct path_qp {
    struct spray_channel *channel;
    struct nic_queues *queues;
    struct ibv_qp *handle;
    struct path_qp *next_in_bucket;
    struct list sends;
    unsigned path;
    uint8_t nic, peer_nic; /* places in the two nic_sets */
    uint8_t path_bits;     /* added to both LIDs, as far as their LMCs allow */
    enum qp_state state;
    uint32_t generation;
};

struct nic_outage {
    unsigned failures;
    uint64_t retry_ns;
};

/* A batch that we posted, or a READ of the peer's that we answer with writes. */
struct rma_op {
    struct spray_send_request request;
    struct list node;
    struct kvf_direct_batch *batch; /* NULL for the peer's */
    uint64_t id;                    /* of a READ */
    struct registration *local;
    uint64_t remote_id;
    uint32_t rkeys[MAX_CHANNEL_NICS]; /* by place in the peer's nic_set */
    uint64_t nearest_paths[SPRAY_MAX_PATHS / 64];
    unsigned posted_sends;
    bool is_acked, is_old;
    uint64_t local_addresses[KVF_MAX_DIRECT_BLOCKS], remote_addresses[KVF_MAX_DIRECT_BLOCKS];
    size_t lengths[KVF_MAX_DIRECT_BLOCKS];
};

enum rma_stage {
    RMA_WRITING,     /* our WRITEs and flushes, in the order of posting */
    RMA_READ_UNSENT, /* our READs, until their READ_REQUEST is queued */
    RMA_READING,     /* our READs, until their READ_DONE arrives */
    RMA_SERVING,     /* the peer's READs, while we write */
    RMA_SERVED,      /* the peer's READs, until their READ_DONE is queued */
    RMA_FREE,
    RMA_STAGES
};

struct verbs_channel {
    enum ibv_qp_type qp_type;
    struct nic_set ours, theirs;
    unsigned posted_sends, unconnected_qps;
    bool has_failed_qps;
    struct nic_outage outages[MAX_CHANNEL_NICS][MAX_CHANNEL_NICS]; /* by our NIC and the peer's */

    struct list ops[RMA_STAGES];
    unsigned peer_read_count;
    uint64_t last_read_id;

    unsigned qp_count;
    struct path_qp qps[];
};

static inline struct verbs_channel *verbs_of(const struct spray_channel *channel)
{
    return channel->wire_state;
}

static inline uint32_t qp_number(const struct path_qp *qp)
{
    return qp->handle ? qp->handle->qp_num : 0;
}

static inline void qp_set_state(struct path_qp *qp, enum qp_state state)
{
    verbs_of(qp->channel)->unconnected_qps +=
        (unsigned)(state != QP_CONNECTED) - (qp->state != QP_CONNECTED);
    qp->state = state;
}

/* Marks a QP for replacement. It is safe within a call of the engine's. */
static inline void qp_fail(struct path_qp *qp)
{
    if (qp->state != QP_CONNECTED)
        return;
    qp_set_state(qp, QP_FAILED);
    verbs_of(qp->channel)->has_failed_qps = true;
    channel_wake(qp->channel);
}

kvf_status qp_create(struct path_qp *qp);
kvf_status qp_connect(struct path_qp *qp, uint32_t peer_qpn);
void qp_stop(const struct path_qp *qp);
/* The NIC then neither reads nor writes for the old QP. Creating the new one may fail. */
void qp_destroy(struct path_qp *qp, bool create_new);
struct path_qp *qp_find(const struct nic_queues *queues, uint32_t qpn);

/* On failure it closes the QP's path, and returns false. */
bool qp_try_to_connect(struct path_qp *qp, uint32_t peer_qpn);
void qps_replace_failed(struct spray_channel *channel);
enum kvf_drop_reason qps_on_replace(struct spray_channel *channel, struct reader *body);
void qps_tick(struct spray_channel *channel, uint64_t now_ns);

void rma_post(struct spray_channel *channel, struct kvf_direct_batch *batch);
bool rma_has_pending(const struct spray_channel *channel, kvf_op op);
void rma_on_write_done(void *channel, struct spray_send_request *request);
void rma_try_complete(struct spray_channel *channel, struct rma_op *op);
void rma_send_messages(struct spray_channel *channel);
bool rma_on_message(struct spray_channel *channel, const void *message, size_t length);
void rma_check_keys(struct spray_channel *channel);
void rma_on_check_keys(struct spray_channel *channel, struct reader *body);
void rma_on_invalid_key(struct spray_channel *channel, uint64_t id);
void rma_fail_deregistered(struct spray_channel *channel);
void rma_close(struct spray_channel *channel);

#endif
