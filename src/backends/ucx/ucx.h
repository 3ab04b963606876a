/* The UCX backend: relay frames as active messages, and put and get on RDMA lanes. sockets.c says
 * which peers the library's TCP reaches instead.
 *
 * UCX pairs up the endpoints that two workers create towards each other, so closing one would
 * break the other's traffic. Two ports therefore share one endpoint, for the channels of both
 * directions, and keep it until it fails. */
#ifndef KVF_UCX_UCX_H
#define KVF_UCX_UCX_H

#include "backends/ucx/nvidia.h"
#include "base/codec.h"
#include "base/error.h"
#include "base/list.h"
#include "base/text.h"

#include <stdatomic.h>
#include <ucp/api/ucp.h>

#define RDMA_CARDS "/sys/class/infiniband"
#define MESSAGE_ID 17
#define ENQUIRY_ID 18
#define ENVELOPE_BYTES 24

enum {
    NETWORK_NICS = 1,
    NETWORK_TCP = 2, /* UCX's, which the user asked for */
};

/* By what a UCX worker reaches others, besides an NVLink fabric. */
struct networks {
    uint32_t kinds;
    uint64_t rocm_network; /* the network_id() within which ROCm's IPC works, or 0 */
};

struct ucx_backend {
    ucp_context_h context;
    bool reports_peers, force_close;
    bool allows_tcp, wants_ucx_tcp; /* by the list of transports, and by own_tcp=no */
    bool needs_more_than_loopback;  /* of UCX's TCP */
    bool needs_worker;              /* without a network, UCX has nothing to do */
    struct networks networks;
    const char *devices_setting;
    char *devices, *tcp_port_range; /* the user's; empty for any */
    uint64_t direct_threshold;
    uint64_t tcp_segment; /* the longest message that our TCP transport takes in one piece */
    uint64_t slow_registration_ms;
    const char *same_host_veto, *cuda_ipc_veto;
    struct equipment equipment;
    struct nvidia nvidia;
    atomic_bool warned_of_tcp;
    bool warned_of_staging;
};

/* A port's address. */
struct ucx_card {
    uint64_t id;
    bool reports_peers;
    uint64_t tcp_segment;
    struct networks networks;
    struct fabric fabric;
    struct kvf_bytes worker;
};

struct ucx_port {
    struct ucx_backend *backend;
    kvf_port *host;
    ucp_worker_h worker; /* NULL unless the backend needs_worker */
    struct kvf_watch events;
    uint64_t id;
    struct writer card;

    struct list endpoints;
    struct list operations; /* all that UCX has yet to complete */
    struct list openings;   /* requests for a channel, until progress has returned */
    struct list spare_buffers;
    size_t spare_count;
    const struct nvidia *nvidia; /* NULL until some endpoint has a cuda_ipc lane */
    bool endpoint_failed, had_events, has_enquiries;
    bool found_no_lane; /* why endpoint_get() last failed */
    char last_refusal[160];
};

/* Something that UCX completes later. It holds a reference to its endpoint. */
struct operation {
    struct list node;
    struct ucx_endpoint *endpoint;
    void (*ended)(struct operation *operation);
    unsigned pending;
    ucs_status_t status;
};

struct ucx_endpoint {
    struct list node;
    struct ucx_port *port;
    ucp_ep_h ep; /* not to be used once `failure` is set */
    size_t references;
    uint64_t peer_id;
    uint64_t nonce, peer_nonce; /* tell one endpoint between two ports from the next */
    ucs_status_t failure;
    bool is_studied; /* its lanes are known */
    bool reports_peer, rdma;
    bool joins_gpus; /* without RDMA */
    uint64_t mapped_types;
    uint32_t payload_bytes;
    char description[96];
    struct list channels;
    struct remote_key **keys; /* a cache; NULL until it is needed */
    struct operation closing;
};

/* Only such an endpoint must be closed in order to let go of memory. Closing one over TCP with data
 * unsent is unsafe: if the peer closes too, UCX 1.22's next progress frees the socket's state while
 * reading, and then writes through it. */
static inline bool endpoint_has_hardware(const struct ucx_endpoint *endpoint)
{
    return endpoint->rdma || endpoint->joins_gpus;
}

struct ucx_channel {
    struct list node;
    struct ucx_endpoint *endpoint;
    kvf_link *link;
    uint64_t id;
    uint32_t next_to_send, next_to_receive;
    struct list early_messages;
    size_t early_bytes;
    struct list sending;
    unsigned sending_count;
    struct send_buffer *filling;
    struct {
        bool is_wanted, is_out;
        unsigned ticks, denials;
    } enquiry;
};

/* failure.c */
kvf_status ucx_check_descriptors(void);
kvf_status ucx_check_locked_memory(const struct ucx_backend *backend);
/* UCX's words for a failure, until the thread's next call. */
const char *ucx_failure_text(ucs_status_t result);
#define FAIL_UCX(result, what)                                                                     \
    KVF_FAIL(KVF_ERR_BACKEND, "UCX cannot %s: %s", what, ucx_failure_text(result))

/* config.c */
extern const struct kvf_option_spec ucx_options[];
/* Leaves out the defaults of the transports in `absent`: bit N for transport N. UCX's TCP is left
 * out unless `tcp_devices` is given, which then replaces the user's list unless it is empty. */
kvf_status ucx_configure(const kvf_options *options, unsigned absent, const char *tcp_devices,
                         struct ucx_backend *backend, ucp_config_t *config);

/* sockets.c */
enum device_kind {
    DEVICE_ABSENT,
    DEVICE_INTERFACE,
    DEVICE_NIC,
};
enum device_kind ucx_device_kind(struct word name); /* as in eth0, mlx5_0 or mlx5_0:1 */
/* What a list like UCX_NET_DEVICES names. All zero for "all", or for a list that excludes. */
struct device_counts {
    unsigned interfaces, nics, absent;
};
struct device_counts ucx_count_devices(const char *list);
/* From a context without TCP and its printed resources: NULL, or ucx_configure()'s `tcp_devices`
 * for one with it, which the caller frees. */
kvf_status ucx_plan_tcp(struct ucx_backend *backend, const char *resources, char **devices_out);
kvf_status ucx_note_networks(struct ucx_backend *backend); /* of the final context */
bool ucx_reaches(void *state, struct kvf_bytes address, bool is_fallback);
void ucx_warn_of_tcp(struct ucx_backend *backend, const char *why); /* once, if there is RDMA */

/* devices.c */
kvf_status ucx_list_devices(char **text_out);
bool host_has_rdma_device(void);
bool host_has_efa(void);
bool ucx_is_at_least(unsigned minor);
const char *ucx_describe_library(void); /* "1.22.0 (/path/libucp.so.0)"; static */
void ucx_warn_of_undriven_cards(void);  /* once in a process */

/* memory.c */
ucs_status_t ucx_map_host(const struct ucx_backend *backend, void *address, size_t length,
                          bool writable, ucp_mem_h *handle_out);
kvf_status ucx_memory_register(void *state, const struct kvf_memory *memory, void **handle_out,
                               struct kvf_bytes *key_out);
void ucx_memory_deregister(void *backend, void *handle);

/* port.c */
extern const struct kvf_carrier_ops ucx_carrier;
bool card_parse(struct kvf_bytes encoded, struct ucx_card *card);

/* endpoint.c */
struct ucx_endpoint *endpoint_find(struct ucx_port *port, uint64_t peer_id);
kvf_status endpoint_get(struct ucx_port *port, const struct ucx_card *card,
                        struct ucx_endpoint **endpoint_out);
void endpoint_drop(struct ucx_endpoint *endpoint);
/* Safe inside UCX's callbacks. The endpoint is closed after the current round of progress. */
void endpoint_fail(struct ucx_endpoint *endpoint, ucs_status_t why);
void endpoint_close(struct ucx_endpoint *endpoint);

/* Begin, then pass the parameters to any number of calls and track each result, then seal. */
ucp_request_param_t operation_begin(struct operation *operation, struct ucx_endpoint *endpoint,
                                    void (*ended)(struct operation *));
void operation_track(struct operation *operation, ucs_status_ptr_t result);
void operation_seal(struct operation *operation);
void operation_end(struct operation *operation);

/* buffer.c */
struct send_buffer {
    struct operation operation;
    struct list node; /* among the spare ones, or its channel's */
    struct ucx_channel *channel;
    ucp_mem_h handle;
    size_t capacity;
    char envelope[ENVELOPE_BYTES];
    char *data;
};
kvf_status buffer_borrow(struct ucx_port *port, size_t capacity, struct send_buffer **buffer_out);
void buffer_return(struct ucx_port *port, struct send_buffer *buffer);
void buffer_send(struct ucx_channel *channel, struct send_buffer *buffer, size_t length);
void buffers_free(struct ucx_port *port);

/* channel.c */
kvf_status ucx_connect(void *port, struct kvf_bytes address, kvf_link *link, void **channel_out);
void ucx_disconnect(void *state, bool abandon);
void *ucx_frame_begin(void *state, size_t capacity, bool ordered);
void ucx_frame_send(void *channel, size_t length);
ucs_status_t ucx_receive(void *state, const void *envelope, size_t envelope_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param);
bool ucx_serve_openings(struct ucx_port *port);
void ucx_drop_openings(struct ucx_port *port);

/* enquiry.c */
void enquiry_begin(struct ucx_channel *channel); /* for one that we have asked for */
void enquiries_tick(void *state, uint64_t now_ns);
ucs_status_t enquiry_receive(void *state, const void *header, size_t header_length, void *data,
                             size_t length, const ucp_am_recv_param_t *param);
void enquiry_note_refusal(struct ucx_port *port, const char *reason);

/* rma.c */
void ucx_direct_post(void *channel, struct kvf_direct_batch *batch);
void ucx_direct_flush(void *channel, struct kvf_direct_batch *batch);
void endpoint_forget_keys(struct ucx_endpoint *endpoint);

/* What memory_register hands out. */
struct ucx_registration {
    ucp_mem_h handle; /* NULL for GPU memory that has no key */
    void *packed_key;
    cuda_context context;
};

#endif
