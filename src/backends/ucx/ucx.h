/* The UCX backend: frames as active messages, and put and get on RDMA lanes. networks.c decides
 * which peers the library's TCP serves instead.
 *
 * UCX pairs up the endpoints that two workers create towards each other, so closing one would break
 * the other's traffic. Two ports therefore share one endpoint, for the channels of both directions,
 * and keep it until it fails. */
#ifndef KVF_UCX_UCX_H
#define KVF_UCX_UCX_H

#include "backends/ucx/nvidia.h"
#include "backends/ucx/reach.h"

#include "base/error.h"
#include "base/list.h"
#include "sys/interfaces.h"

#include <stdatomic.h>
#include <ucp/api/ucp.h>

#define MESSAGE_ID 17
#define PROBE_ID 18
#define HEADER_BYTES 24

/* The networks on which a UCX worker reaches others. */
enum {
    NETWORK_NICS = 1,
    NETWORK_TCP = 2, /* UCX's, which the user asked for */
};

struct ucx_backend {
    ucp_context_h context;
    bool reports_peers, force_close;
    bool allows_tcp, wants_ucx_tcp; /* by the list of transports, and by own_tcp=no */
    bool needs_more_than_loopback;  /* of UCX's TCP */
    bool needs_worker;              /* without a network, UCX has nothing to do */
    bool must_poll;                 /* some transport of its cannot wake a worker */
    uint32_t networks;
    const char *devices_setting;
    char *devices, *tcp_port_range; /* the user's; empty for any */
    const char *range_setting;      /* NULL, or what has given UCX's TCP a range */
    unsigned first_port, last_port;
    char *gpu_devices; /* NULL, or ucx_choose_gpu_devices()'s, which UCX gets instead */
    uint64_t direct_threshold;
    uint64_t tcp_segment; /* the longest message that our TCP transport takes in one piece */
    uint64_t slow_registration_ms;
    const char *same_host_disabled_reason, *cuda_ipc_disabled_reason, *rocm_ipc_disabled_reason;
    struct capabilities caps;
    struct nvidia nvidia;
    atomic_bool warned_of_tcp, warned_of_lanes;
    bool warned_of_staging;
};

/* A port's address. */
struct ucx_address {
    uint64_t id;
    bool reports_peers;
    uint64_t tcp_segment;
    uint32_t networks;
    struct kvf_bytes worker;
    struct kvf_bytes sockets; /* an address record of UCX's TCP, for errors */
};

struct ucx_port {
    struct ucx_backend *backend;
    kvf_port *host;
    ucp_worker_h worker; /* NULL unless the backend needs_worker */
    struct kvf_watch events;
    uint64_t id;
    struct writer address;
    size_t socket_count, sockets_tried;
    int sockets[MAX_ADDRESSES]; /* UCX's, on which its TCP listens */

    struct list endpoints;
    struct list operations;    /* all that UCX has yet to complete */
    struct list open_requests; /* held until ucp_worker_progress() has returned */
    struct list spare_buffers;
    size_t spare_count;
    bool endpoint_failed, had_events, has_probes;
    bool found_no_lane; /* why endpoint_get() last failed */
    char last_refusal[160];
};

/* Calls that UCX completes later, tracked as one. An operation holds a reference to its endpoint.
 */
struct operation {
    struct list node;
    struct ucx_endpoint *endpoint;
    void (*ended)(struct operation *operation); /* or NULL */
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
    bool has_lanes; /* the fields below have been derived from them */
    bool reports_peer, rdma;
    uint32_t payload_bytes;
    char description[96];
    struct list channels;
    struct remote_key **keys; /* a cache; NULL until it is needed */
    struct lanes *lanes;      /* likewise */
    struct operation closing;
};

struct ucx_channel {
    struct list node;
    struct ucx_endpoint *endpoint;
    kvf_link *conn;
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
    } probe;
};

/* failure.c */
kvf_status ucx_check_descriptors(void);
kvf_status ucx_check_ports(const struct ucx_backend *backend);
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

/* networks.c */
void ucx_add_name(struct writer *list, struct word name); /* once; keeps the list terminated */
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
/* Decides, from a context without TCP and its printed resources, whether UCX needs its own TCP. If
 * so, gives ucx_configure()'s `tcp_devices`, which the caller frees; otherwise NULL. */
kvf_status ucx_plan_tcp(struct ucx_backend *backend, const char *resources, char **devices_out);
/* Where only some of a context's NICs take GPU memory, sets gpu_devices to leave out the rest. */
kvf_status ucx_choose_gpu_devices(struct ucx_backend *backend, const char *resources);
void ucx_find_networks(struct ucx_backend *backend); /* of the final context */
bool ucx_reaches(void *state, struct kvf_bytes address, bool is_fallback);

/* devices.c */
kvf_status ucx_list_devices(char **text_out);
bool ucx_nic_takes_gpu_memory(const char *nic); /* by dma-buf or peer memory */
bool host_has_rdma_device(void);
bool ucx_is_at_least(unsigned minor);
const char *ucx_describe_library(void); /* "1.22.0 (/path/libucp.so.0)"; static */
void ucx_warn_of_tcp(struct ucx_backend *backend, const char *why); /* once, if there is RDMA */
void ucx_warn_of_undriven_nics(void);                               /* once in a process */

/* memory.c */
ucs_status_t ucx_map_host(const struct ucx_backend *backend, void *address, size_t length,
                          bool writable, ucp_mem_h *handle_out);
kvf_status ucx_memory_register(void *state, const struct kvf_memory *memory, void **handle_out,
                               struct kvf_bytes *key_out);
void ucx_memory_deregister(void *backend, void *handle);

/* overrides.c. Until it is called with NULL, the port notes the listeners that UCX opens here. */
void ucx_collect_sockets(struct ucx_port *port);

/* port.c */
extern const struct kvf_carrier_ops ucx_transport;

/* address.c */
kvf_status ucx_address_write(struct ucx_port *port);
bool ucx_address_parse(struct kvf_bytes encoded, struct ucx_address *address);

/* endpoint.c */
struct ucx_endpoint *endpoint_find(struct ucx_port *port, uint64_t peer_id);
struct ucx_channel *channel_find(struct ucx_port *port, uint64_t peer_id, uint64_t id);
kvf_status endpoint_get(struct ucx_port *port, const struct ucx_address *peer,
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
    char header[HEADER_BYTES];
    char *data;
};
kvf_status buffer_borrow(struct ucx_port *port, size_t capacity, struct send_buffer **buffer_out);
void buffer_return(struct ucx_port *port, struct send_buffer *buffer);
void buffer_send(struct ucx_channel *channel, struct send_buffer *buffer, size_t length);
void buffers_free(struct ucx_port *port);

/* channel.c */
kvf_status ucx_connect(void *port, struct kvf_bytes address, kvf_link *conn, void **channel_out);
void ucx_disconnect(void *state, bool abandon);
void *ucx_frame_begin(void *state, size_t capacity, bool ordered);
void ucx_frame_send(void *channel, size_t length);
ucs_status_t ucx_receive(void *state, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param);
bool ucx_serve_open_requests(struct ucx_port *port);
void held_messages_free(struct list *messages);

/* probe.c */
void probe_begin(struct ucx_channel *channel); /* for a channel that this side has opened */
void probes_tick(void *state, uint64_t now_ns);
ucs_status_t probe_receive(void *state, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param);
void probe_record_refusal(struct ucx_port *port, const char *reason);

/* rma.c */
const char *ucx_direct_veto(void *channel, void *local_handle, struct kvf_bytes remote_key);
void ucx_direct_post(void *channel, struct kvf_direct_batch *batch);
void ucx_direct_flush(void *channel, struct kvf_direct_batch *batch);
void endpoint_forget_keys(struct ucx_endpoint *endpoint);

/* What memory_register hands out. */
struct ucx_registration {
    ucp_mem_h handle; /* NULL for GPU memory that has no key */
    void *packed_key;
    uint64_t domains; /* the key's */
};

#endif
