/* Which of this host's network interfaces a backend may use, and binding sockets to them. */
#ifndef KVF_SYS_INTERFACES_H
#define KVF_SYS_INTERFACES_H

#include "base/text.h"
#include "sys/address.h"
#include "sys/cpus.h"

#include <net/if.h>

#define RDMA_NICS "/sys/class/infiniband"

/* One address of an interface. */
struct interface {
    char name[IF_NAMESIZE]; /* or the address's label, as in eth0:1 */
    union ip_address address, mask;
    unsigned index;      /* 0 for loopback and dummy interfaces, whose packets use other ones */
    bool is_bound;       /* its sockets send and receive through it alone */
    uint32_t speed_mbit; /* of its link; 0 where that is not known */
    int node;            /* of its NIC, or NO_NODE */
};

struct interfaces {
    bool is_confined;   /* by some setting */
    bool is_own_choice; /* by a setting of this backend, so those of other backends do not count */
    size_t count;
    struct interface entries[MAX_ADDRESSES];
};

enum filter_syntax {
    FILTER_OPTION, /* interfaces and addresses, each of which must be up */
    FILTER_UCX,    /* interfaces and RDMA NICs; a leading ^ excludes them */
    FILTER_UCCL,   /* prefixes, or whole names after a leading =; a leading ^ excludes them */
};

/* A setting that lists interfaces, with commas. */
struct interface_filter {
    const char *setting, *names;
    enum filter_syntax syntax;
};

/* Finds the addresses that are up and that the backend may use. Each filter narrows the choice,
 * unless it would leave nothing. The variables of all backends count where none of the backend's
 * `own` filters does. Where no filter names an IP interface, RDMA NICs stand for theirs.
 *
 * KVF_ERR_UNSUPPORTED: the filters leave nothing. `ip_version` is "4", "6" or "any". */
kvf_status interfaces_choose(const char *backend, const char *ip_version,
                             const struct interface_filter *own, size_t own_count,
                             struct interfaces *found);
/* As interfaces_choose(), for a port that belongs to no backend. A confined choice may be empty,
 * and an unconfined one lists nothing. */
kvf_status interfaces_for_service(const char *service, const struct interface_filter *own,
                                  struct interfaces *found);
/* Widens a choice by another. */
void interfaces_unite(struct interfaces *ours, const struct interfaces *theirs);
/* Narrows a choice to another backend's, as a filter would. Returns whether it changed. */
bool interfaces_inherit(struct interfaces *ours, const struct interfaces *theirs);
/* Lists all addresses that are up, one to a line. */
kvf_status interfaces_list(struct writer *lines);

/* Whether a list with commas, which may be NULL, has the name. Ignores letter case. */
bool names_include(const char *names, struct word name);

/* The filter is a list of names, each with an optional ":port", as UCCL and NCCL take it. The names
 * are prefixes unless the list starts with "=", and a leading "^" negates it. Empty passes all. */
bool port_passes(const char *filter, const char *name, unsigned port);

/* Whether a list in UCX's syntax includes an RDMA NIC of this host. */
bool names_a_nic(const char *names);

/* Returns the interface with that address, or NULL. The port does not matter. */
const struct interface *interfaces_find(const struct interfaces *interfaces,
                                        const union ip_address *address);
bool interface_has_neighbour(const struct interface *interface, const union ip_address *address);

/* The index to bind its sockets to, or 0 to leave them to the routing table. */
static inline unsigned interface_device(const struct interface *interface)
{
    return interface->is_bound ? interface->index : 0;
}

/* Does nothing for device 0, or for a socket that is bound already. */
void socket_bind_device(int fd, unsigned device);

/* How likely an address is to lead to the peer, best first. */
enum address_rank {
    RANK_LOOPBACK,
    RANK_SAME_SUBNET,
    RANK_ROUTED,
    RANK_ALSO_OURS,
    RANK_USELESS
};

/* One way to reach a peer's address. */
struct address_pair {
    union ip_address remote;
    union ip_address local; /* AF_UNSPEC: whichever the kernel picks */
    unsigned device;        /* as from interface_device() */
    enum address_rank rank;
    uint32_t local_nic, remote_nic; /* each host's index of its interface, or 0 */
    uint32_t speed_mbit;            /* of the slower of the two links */
    int node;                       /* of our NIC, or NO_NODE */
};

#define PAIR_TEXT_BYTES (2 * ADDRESS_TEXT_BYTES + 8)

/* Returns `text`. */
const char *pair_text(const struct address_pair *pair, char text[PAIR_TEXT_BYTES]);

/* Negative if `a` is the better: by its speed, and then by its rank. */
int pair_compare(const struct address_pair *a, const struct address_pair *b);

static inline bool pair_is_distant(const struct address_pair *pair, int node)
{
    return node != NO_NODE && pair->node != NO_NODE && pair->node != node;
}

/* Best first. Equal ones keep their order, but those on the caller's NUMA node lead. */
void pairs_sort(struct address_pair *pairs, size_t count);

/* Pairs a peer's addresses with ours, likeliest first, and leaves out those that cannot lead to the
 * peer. Returns how many it wrote. */
size_t pair_addresses(const struct address_record *record, const struct interfaces *ours,
                      uint64_t our_network, struct address_pair *pairs, size_t capacity);

#endif
