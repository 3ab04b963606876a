/* The order in which to try a peer's addresses, and from which of ours. */
#include "sys/interfaces.h"

#include "base/util.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

/* For a link that tells none. It is what virtual ones claim, so those do not outrank it. */
#define UNKNOWN_MBIT 10000

/* A peer's address, and the local interfaces that have yet to be paired with it. */
struct destination {
    struct address_pair pair;       /* but for our side */
    const struct interface *routed; /* where the routing table sends it, if we may use that */
    bool is_left_to_kernel;
    uint64_t others; /* bit N: our interface N */
};

static enum address_rank rank_of(const union ip_address *address, const struct interfaces *ours,
                                 bool same_network)
{
    if (address_is_loopback(address))
        return same_network ? RANK_LOOPBACK : RANK_USELESS;
    /* Container bridges have the same address on every host. */
    if (interfaces_find(ours, address))
        return RANK_ALSO_OURS;
    for (size_t i = 0; i < ours->count; i++) {
        if (interface_has_neighbour(&ours->entries[i], address))
            return RANK_SAME_SUBNET;
    }
    return RANK_ROUTED;
}

/* The address that the kernel would send from, or AF_UNSPEC. Nothing is sent. */
static union ip_address routed_source(const union ip_address *remote)
{
    union ip_address source = {.v6 = {0}};
    int fd = kvf_socket(remote->any.sa_family, SOCK_DGRAM, 0);
    if (fd < 0)
        return source;
    if (connect(fd, &remote->any, address_length(remote)) == 0)
        getsockname(fd, &source.any, &(socklen_t){sizeof source});
    close(fd);
    return source;
}

static struct destination find_sources(const union ip_address *address,
                                       const struct interfaces *ours)
{
    struct destination to = {.pair.remote = *address, .is_left_to_kernel = true};
    if (address_is_loopback(address) || interfaces_find(ours, address))
        return to;
    union ip_address source = routed_source(address);
    if (address_same_host(&source, address))
        return to; /* it never leaves this host */

    const struct interface *routed = interfaces_find(ours, &source);
    to.is_left_to_kernel = !ours->is_confined;
    to.routed = routed;
    uint64_t same_family = 0;
    for (size_t i = 0; i < ours->count; i++) {
        const struct interface *one = &ours->entries[i];
        if (!one->is_bound || one->address.any.sa_family != address->any.sa_family ||
            address_is_loopback(&one->address) || (routed && one->index == routed->index))
            continue;
        same_family |= UINT64_C(1) << i;
        to.others |= interface_has_neighbour(one, address) ? UINT64_C(1) << i : 0;
    }
    if (ours->is_confined && !routed && !to.others)
        to.others = same_family;
    return to;
}

/* Destinations start at different interfaces, so that the first pairs use them all. */
static const struct interface *take_other(struct destination *to, size_t turn,
                                          const struct interfaces *ours)
{
    uint64_t left = to->others;
    for (turn %= (size_t)__builtin_popcountll(left); turn; turn--)
        left &= left - 1;
    int index = __builtin_ctzll(left);
    to->others &= ~(UINT64_C(1) << index);
    return &ours->entries[index];
}

static uint32_t speed_or_default(uint32_t speed_mbit)
{
    return speed_mbit ? speed_mbit : UNKNOWN_MBIT;
}

static bool take_pair(struct destination *to, size_t turn, const struct interfaces *ours,
                      struct address_pair *pair)
{
    const struct interface *local = to->routed;
    if (!local && !to->is_left_to_kernel) {
        if (!to->others)
            return false;
        local = take_other(to, turn, ours);
    }
    *pair = to->pair;
    pair->local_nic = local ? local->index : 0;
    pair->node = local ? local->node : NO_NODE;
    pair->speed_mbit = (uint32_t)min_u64(speed_or_default(pair->speed_mbit),
                                         speed_or_default(local ? local->speed_mbit : 0));
    if (local && !to->is_left_to_kernel) {
        pair->local = local->address;
        pair->device = interface_device(local);
    }
    to->routed = NULL;
    to->is_left_to_kernel = false;
    return true;
}

size_t pair_addresses(const struct address_record *record, const struct interfaces *ours,
                      uint64_t our_network, struct address_pair *pairs, size_t capacity)
{
    struct destination destinations[MAX_ADDRESSES];
    size_t count = 0;
    for (enum address_rank rank = RANK_LOOPBACK; rank < RANK_USELESS; rank++) {
        for (size_t i = 0; i < record->count; i++) {
            if (rank_of(&record->addresses[i], ours, record->network == our_network) != rank)
                continue;
            struct destination *to = &destinations[count++];
            *to = find_sources(&record->addresses[i], ours);
            to->pair.rank = rank;
            to->pair.remote_nic = record->nics[i].index;
            to->pair.speed_mbit = record->nics[i].speed_mbit;
        }
    }
    /* Every destination gets its first pair before any gets a second. */
    size_t written = 0;
    for (size_t round = 0; round <= ours->count; round++) {
        for (size_t i = 0; i < count && written < capacity; i++)
            written += take_pair(&destinations[i], i, ours, &pairs[written]);
    }
    return written;
}

const char *pair_text(const struct address_pair *pair, char text[PAIR_TEXT_BYTES])
{
    char remote[ADDRESS_TEXT_BYTES];
    char local[ADDRESS_TEXT_BYTES];
    bool has_source = pair->local.any.sa_family != AF_UNSPEC;
    snprintf(text, PAIR_TEXT_BYTES, "%s%s%s", address_text(&pair->remote, remote),
             has_source ? " from " : "", has_source ? address_text(&pair->local, local) : "");
    return text;
}

static bool crosses_network(const struct address_pair *pair)
{
    return pair->rank == RANK_SAME_SUBNET || pair->rank == RANK_ROUTED;
}

int pair_compare(const struct address_pair *a, const struct address_pair *b)
{
    if (crosses_network(a) && crosses_network(b) && a->speed_mbit != b->speed_mbit)
        return a->speed_mbit > b->speed_mbit ? -1 : 1;
    return (int)a->rank - (int)b->rank;
}

static bool precedes(const struct address_pair *a, const struct address_pair *b, int node)
{
    int order = pair_compare(a, b);
    return order ? order < 0 : !pair_is_distant(a, node) && pair_is_distant(b, node);
}

void pairs_sort(struct address_pair *pairs, size_t count)
{
    int node = current_node();
    for (size_t i = 1; i < count; i++) {
        struct address_pair moving = pairs[i];
        size_t at = i;
        for (; at && precedes(&moving, &pairs[at - 1], node); at--)
            pairs[at] = pairs[at - 1];
        pairs[at] = moving;
    }
}
