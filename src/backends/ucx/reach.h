/* Whether UCX can put and get GPU memory, decided from what it reports. A put that finds no
 * protocol would fail its request, so whatever is in doubt is staged. Nothing here calls UCX. */
#ifndef KVF_UCX_REACH_H
#define KVF_UCX_REACH_H

#include <kvferry/backend.h>

#include <ucs/memory/memory_type.h>

#define MAX_DOMAINS 64

enum transport {
    TRANSPORT_TCP,
    TRANSPORT_RC,
    TRANSPORT_SRD,
    TRANSPORT_RDMA, /* RC and SRD among them */
    TRANSPORT_CUDA_COPY,
    TRANSPORT_GDR_COPY,
    TRANSPORT_ROCM_COPY,
    TRANSPORTS
};

/* What a UCX context has. */
struct capabilities {
    uint64_t domains[TRANSPORTS]; /* bit N: memory domain N has that transport */
    bool tcp_leaves_host;         /* TCP has an interface other than loopback */
    bool has_other_network;       /* a transport that is none of the above, and not the host's */
};

/* What UCX has made of some GPU memory. */
struct mapping {
    ucs_memory_type_t type;
    struct kvf_bytes key;
};

/* An endpoint's lanes for puts and gets. UCX pairs each NIC with just one of the peer's. */
struct lanes {
    uint64_t far_ends[MAX_DOMAINS]; /* for each of our domains, the peer's that it has a lane to */
};

/* Bit N: the name is that of transport N. */
unsigned transports_named(const char *name);

/* Parses the text of ucp_context_print_info(), since no call tells a context's domains. */
void capabilities_parse(const char *text, struct capabilities *caps);

/* These return NULL if UCX can put and get, or else a static string with the cause and its cure. */
const char *why_no_gpu_is_reached(const struct capabilities *caps);
const char *why_not_reached(const struct capabilities *caps, const struct mapping *mapping);

/* Whether UCX has an RDMA transport, or one that is unknown here. */
bool has_nics(const struct capabilities *caps);

/* The memory domains with which a packed key's memory is registered. */
uint64_t key_domains(struct kvf_bytes key);

/* Parses the text of ucp_ep_print_info(), since no call tells where a lane ends. */
void lanes_parse(const char *text, struct lanes *lanes_out);
bool lanes_join(const struct lanes *lanes, uint64_t our_domains, uint64_t their_domains);

#endif
