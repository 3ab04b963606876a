/* libfabric with its provider efa alone, for processes of one machine. It aborts on misuse, and on
 * whatever the real one would do in software or never finish. Calls that it lacks are NULL. */
#ifndef KVF_TESTS_FAKE_EFA_INTERNAL_H
#define KVF_TESTS_FAKE_EFA_INTERNAL_H

#include "backends/common/libfabric.h"
#include "base/list.h"
#include "host.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_TX_SIZE 4096
#define MAX_RX_SIZE 8192

#define DEMAND(condition) ((condition) ? (void)0 : misuse(#condition, __func__))
_Noreturn void misuse(const char *condition, const char *function);
void *allocate(size_t bytes); /* zeroed */
bool has_switch(const char *name);

struct domain {
    struct fid_domain fid;
    pthread_mutex_t lock; /* of all that was opened on it */
    atomic_uint children;
    struct efa_host *host;
    unsigned bus;
    bool has_hmem, has_offsets, has_cache, can_read, can_write, has_dmabuf, has_peermem;
    char *records; /* see memory.c */
    uint32_t last_key;
    struct list regions;
};

static inline void unlock_domain(struct domain **domain)
{
    pthread_mutex_unlock(&(*domain)->lock);
}

/* Until the end of the block. */
#define LOCK(of)                                                                                   \
    struct domain *locked __attribute__((cleanup(unlock_domain))) = (of);                          \
    pthread_mutex_lock(&locked->lock)

struct event_queue {
    struct fid_eq fid;
    atomic_uint errors, users;
};

/* An endpoint's name, of EFA's length. */
struct name {
    uint64_t records;
    uint64_t qkey; /* random */
    uint64_t qpn;
    int32_t pid;
    uint32_t bus;
};

struct peer {
    struct name name;
    struct efa_host *host; /* NULL if no endpoint had that name */
    int socket;
    bool is_greeted, has_asked;
    bool has_gap; /* a message failed, and the receiver holds all later ones back for it */
    uint64_t full_in_round;
};

struct address_vector {
    struct fid_av fid;
    struct domain *domain;
    bool is_bound;
    struct peer *peers;
    size_t count;
};

struct completion_queue {
    struct fid_cq fid;
    struct domain *domain;
    struct endpoint *endpoint;
    struct fi_cq_err_entry failure; /* unread while it has an error */
};

struct region {
    struct fid_mr fid;
    struct domain *domain;
    struct list node;
    unsigned opens, operations;
    struct record {
        uint64_t key, access, start, length;
        char *bytes;
        bool is_emulated;
    } record;
    struct iovec mapping; /* of a dma-buf */
};

struct operation {
    uint64_t kind; /* FI_SEND, FI_RECV, FI_READ or FI_WRITE */
    void *context;
    struct region *region;
    struct iovec local;
    fi_addr_t peer;
    uint64_t remote, key;
};

struct endpoint {
    struct fid_ep fid;
    struct domain *domain;
    struct address_vector *av;
    struct completion_queue *cq;
    struct event_queue *eq;
    struct name name;
    int socket; /* -1 until it is enabled */
    bool may_use_cuda;
    uint64_t random, round;
    size_t tx_size, rx_size, packets;
    struct operation *pending, *receives;
    size_t pending_count, receive_count;
};

/* memory.c */
extern struct fi_ops_mr region_calls;
void records_open(struct domain *domain);
void records_close(struct domain *domain);
/* Checks the descriptor, and holds its region. */
struct operation operation_on(struct domain *domain, uint64_t kind, const void *address,
                              size_t length, void *descriptor, void *context);
/* Puts or gets. Returns 0 or libfabric's error. */
int copy_remotely(const struct domain *domain, const struct peer *peer,
                  const struct operation *operation);

/* endpoint.c */
int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context);
int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context);
int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out,
                  void *context);
bool peer_exists(const struct peer *peer);

/* transfer.c */
extern struct fi_ops_msg message_calls;
extern struct fi_ops_rma rma_calls;
extern struct fi_ops_cq queue_calls;

#endif
