#include "sys/address.h"

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <stdio.h>

enum rank {
    RANK_LOOPBACK,
    RANK_SAME_SUBNET,
    RANK_ROUTED,
    RANK_ALSO_OURS,
    RANK_USELESS
};

static bool is_v4(const union ip_address *address)
{
    return address->any.sa_family == AF_INET;
}

socklen_t address_length(const union ip_address *address)
{
    return is_v4(address) ? sizeof address->v4 : sizeof address->v6;
}

static struct kvf_bytes host_part(const union ip_address *address)
{
    return is_v4(address) ? (struct kvf_bytes){&address->v4.sin_addr, sizeof(struct in_addr)}
                          : (struct kvf_bytes){&address->v6.sin6_addr, sizeof(struct in6_addr)};
}

uint16_t address_port(const union ip_address *address)
{
    return ntohs(is_v4(address) ? address->v4.sin_port : address->v6.sin6_port);
}

void address_set_port(union ip_address *address, uint16_t port)
{
    *(is_v4(address) ? &address->v4.sin_port : &address->v6.sin6_port) = htons(port);
}

bool address_same_host(const union ip_address *a, const union ip_address *b)
{
    return a->any.sa_family == b->any.sa_family &&
           memcmp(host_part(a).data, host_part(b).data, host_part(a).length) == 0;
}

const char *address_text(const union ip_address *address, char text[ADDRESS_TEXT_BYTES])
{
    char host[INET6_ADDRSTRLEN] = "";
    inet_ntop(address->any.sa_family, host_part(address).data, host, sizeof host);
    if (!address_port(address))
        snprintf(text, ADDRESS_TEXT_BYTES, "%s", host);
    else
        snprintf(text, ADDRESS_TEXT_BYTES, is_v4(address) ? "%s:%u" : "[%s]:%u", host,
                 address_port(address));
    return text;
}

/* A link-local address means nothing to a peer without its interface's number. */
static bool describe(const struct ifaddrs *found, int family, struct interface *interface)
{
    if (!found->ifa_addr || !found->ifa_netmask || !(found->ifa_flags & IFF_UP))
        return false;
    sa_family_t theirs = found->ifa_addr->sa_family;
    if ((theirs != AF_INET && theirs != AF_INET6) || (family != AF_UNSPEC && family != theirs))
        return false;
    *interface = (struct interface){.address.any.sa_family = theirs};
    snprintf(interface->name, sizeof interface->name, "%s", found->ifa_name);
    size_t length = address_length(&interface->address);
    memcpy(&interface->address, found->ifa_addr, length);
    memcpy(&interface->mask, found->ifa_netmask, length);
    return theirs == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&interface->address.v6.sin6_addr);
}

static bool is_named(const struct interface *interface, struct word name)
{
    char text[ADDRESS_TEXT_BYTES];
    return word_is(name, interface->name) || word_is(name, address_text(&interface->address, text));
}

static bool is_wanted(const struct interface *interface, const char *wanted)
{
    bool any = false;
    for (struct word name; next_word(&wanted, ',', &name); any = true) {
        if (is_named(interface, name))
            return true;
    }
    return !any;
}

static kvf_status check_all_found(const char *backend, const char *wanted,
                                  const struct interfaces *found)
{
    for (struct word name; next_word(&wanted, ',', &name);) {
        size_t i = 0;
        while (i < found->count && !is_named(&found->entries[i], name))
            i++;
        if (i == found->count)
            return KVF_FAIL(KVF_ERR_BACKEND,
                            "option interfaces of backend %s names '%.*s', which is not up here "
                            "with a usable address",
                            backend, name.length, name.text);
    }
    return KVF_OK;
}

static kvf_status find(const char *backend, const char *wanted, int family,
                       struct interfaces *found)
{
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot list the network interfaces");
    size_t matching = 0;
    found->count = 0;
    for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
        struct interface interface;
        if (describe(one, family, &interface) && is_wanted(&interface, wanted) &&
            matching++ < MOST_ADDRESSES)
            found->entries[found->count++] = interface;
    }
    freeifaddrs(all);
    if (matching > MOST_ADDRESSES)
        kvf_log(KVF_LOG_WARN, "%s uses %d of this host's %zu addresses; choose with `interfaces`",
                backend, MOST_ADDRESSES, matching);
    return check_all_found(backend, wanted, found);
}

kvf_status interfaces_choose(const char *backend, const kvf_options *options,
                             struct interfaces *found)
{
    const char *version = kvf_option_text(options, "ip_version");
    int family = AF_UNSPEC;
    if (strcmp(version, "any") != 0)
        family = strcmp(version, "4") == 0 ? AF_INET : AF_INET6;
    kvf_status status = find(backend, kvf_option_text(options, "interfaces"), family, found);
    if (!status && !found->count)
        return KVF_FAIL(KVF_ERR_BACKEND, "no network interface is up with IP version %s", version);
    return status;
}

kvf_status interfaces_list(struct writer *lines)
{
    struct interfaces found;
    kvf_status status = find("kvferry", "", AF_UNSPEC, &found);
    for (size_t i = 0; !status && i < found.count; i++) {
        const struct interface *one = &found.entries[i];
        char address[ADDRESS_TEXT_BYTES];
        const char *parts[] = {one->name, " ", address_text(&one->address, address), "\n"};
        for (size_t part = 0; part < COUNT_OF(parts); part++)
            write_raw(lines, parts[part], strlen(parts[part]));
    }
    return status;
}

void card_write(struct writer *writer, const struct port_card *card)
{
    write_u64(writer, card->token);
    write_u64(writer, card->network);
    for (size_t i = 0; i < card->count; i++) {
        write_u32(writer, address_port(&card->addresses[i]));
        write_bytes(writer, host_part(&card->addresses[i]));
    }
}

bool card_read(struct kvf_bytes encoded, struct port_card *card)
{
    struct reader reader = {.data = encoded.data, .left = encoded.length};
    card->token = read_u64(&reader);
    card->network = read_u64(&reader);
    for (card->count = 0; reader.left && card->count < MOST_ADDRESSES; card->count++) {
        uint16_t port = htons((uint16_t)read_u32(&reader));
        struct kvf_bytes host = read_bytes(&reader);
        union ip_address *address = &card->addresses[card->count];
        if (host.length == sizeof(struct in_addr)) {
            address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = port};
            memcpy(&address->v4.sin_addr, host.data, host.length);
        } else if (host.length == sizeof(struct in6_addr)) {
            address->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = port};
            memcpy(&address->v6.sin6_addr, host.data, host.length);
        } else {
            return false;
        }
    }
    return !reader.failed && !reader.left;
}

bool address_is_loopback(const union ip_address *address)
{
    return is_v4(address) ? ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
                          : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

static enum rank rank_beside(const union ip_address *address, const struct interface *ours)
{
    if (address->any.sa_family != ours->address.any.sa_family)
        return RANK_ROUTED;
    struct kvf_bytes theirs = host_part(address);
    const uint8_t *own = host_part(&ours->address).data;
    const uint8_t *mask = host_part(&ours->mask).data;
    for (size_t i = 0; i < theirs.length; i++) {
        if ((((const uint8_t *)theirs.data)[i] ^ own[i]) & mask[i])
            return RANK_ROUTED;
    }
    /* Container bridges have the same address on every host. */
    return memcmp(theirs.data, own, theirs.length) == 0 ? RANK_ALSO_OURS : RANK_SAME_SUBNET;
}

static enum rank rank_of(const union ip_address *address, const struct interfaces *ours,
                         bool same_network)
{
    if (address_is_loopback(address))
        return same_network ? RANK_LOOPBACK : RANK_USELESS;
    enum rank rank = RANK_ROUTED;
    for (size_t i = 0; i < ours->count && rank != RANK_ALSO_OURS; i++) {
        enum rank beside = rank_beside(address, &ours->entries[i]);
        if (beside != RANK_ROUTED)
            rank = beside;
    }
    return rank;
}

void card_rank(struct port_card *card, const struct interfaces *ours, uint64_t our_network)
{
    const struct port_card unranked = *card;
    card->count = 0;
    for (enum rank rank = RANK_LOOPBACK; rank < RANK_USELESS; rank++) {
        for (size_t i = 0; i < unranked.count; i++) {
            if (rank_of(&unranked.addresses[i], ours, card->network == our_network) == rank)
                card->addresses[card->count++] = unranked.addresses[i];
        }
    }
}
