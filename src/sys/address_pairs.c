/* The order in which to try a peer's addresses, and from which of ours. */
#include "sys/interfaces.h"

#include "base/util.h"

#include <sys/socket.h>
#include <unistd.h>

enum rank {
    RANK_LOOPBACK,
    RANK_SAME_SUBNET,
    RANK_ROUTED,
    RANK_ALSO_OURS,
    RANK_USELESS
};

/* A peer's address, and the local interfaces that have yet to be paired with it. */
struct destination {
    const union ip_address *address;
    const struct interface *routed; /* where the routing table sends it, if we may use that */
    bool is_left_to_kernel;
    uint64_t others; /* bit N: our interface N */
};

static enum rank rank_of(const union ip_address *address, const struct interfaces *ours,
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
    struct destination to = {.address = address, .is_left_to_kernel = true};
    if (address_is_loopback(address) || interfaces_find(ours, address))
        return to;
    union ip_address source = routed_source(address);
    if (address_same_host(&source, address))
        return to; /* it never leaves this host */

    const struct interface *routed = interfaces_find(ours, &source);
    to.is_left_to_kernel = !ours->is_confined;
    to.routed = ours->is_confined ? routed : NULL;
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

static bool take_pair(struct destination *to, size_t turn, const struct interfaces *ours,
                      struct address_pair *pair)
{
    const struct interface *local = to->routed;
    if (!local && !to->is_left_to_kernel) {
        if (!to->others)
            return false;
        local = take_other(to, turn, ours);
    }
    to->routed = NULL;
    to->is_left_to_kernel = false;
    *pair = (struct address_pair){.remote = *to->address};
    if (local) {
        pair->local = local->address;
        pair->device = interface_device(local);
    }
    return true;
}

size_t pair_addresses(const struct address_record *record, const struct interfaces *ours,
                      uint64_t our_network, struct address_pair *pairs, size_t capacity)
{
    struct destination destinations[MAX_ADDRESSES];
    size_t count = 0;
    for (enum rank rank = RANK_LOOPBACK; rank < RANK_USELESS; rank++) {
        for (size_t i = 0; i < record->count; i++) {
            if (rank_of(&record->addresses[i], ours, record->network == our_network) == rank)
                destinations[count++] = find_sources(&record->addresses[i], ours);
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
