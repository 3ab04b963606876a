#include "sys/interfaces.h"

#include "base/error.h"
#include "base/text_file.h"
#include "base/util.h"

#include <glob.h>
#include <ifaddrs.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

#ifndef SO_BINDTOIFINDEX
#define SO_BINDTOIFINDEX 62
#endif

#define ALL ((struct word){"all", 3})

/* A tunnel runs over some other link, whatever speed it claims. */
#define TUNNEL_MBIT 1

/* A host may have more addresses than a backend can use, so filters come before the limit. */
struct candidates {
    struct interface *entries;
    size_t count;
    bool is_confined, lacked_memory;
};

/* A link-local address means nothing to a peer without its interface's number. */
static bool is_usable(const struct ifaddrs *one, int family)
{
    if (!one->ifa_addr || !one->ifa_netmask || !(one->ifa_flags & IFF_UP))
        return false;
    const union ip_address *address = (const void *)one->ifa_addr;
    if (one->ifa_addr->sa_family == AF_INET6)
        return family != AF_INET && !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
    return one->ifa_addr->sa_family == AF_INET && family != AF_INET6;
}

static kvf_status describe(const struct ifaddrs *one, struct interface *interface)
{
    *interface = (struct interface){.address.any.sa_family = one->ifa_addr->sa_family};
    snprintf(interface->name, sizeof interface->name, "%s", one->ifa_name);
    size_t length = address_length(&interface->address);
    memcpy(&interface->address, one->ifa_addr, length);
    memcpy(&interface->mask, one->ifa_netmask, length);

    bool is_dummy = (one->ifa_flags & (IFF_BROADCAST | IFF_NOARP | IFF_MULTICAST)) ==
                    (IFF_BROADCAST | IFF_NOARP);
    if (is_dummy || (one->ifa_flags & IFF_LOOPBACK))
        return KVF_OK;
    interface->speed_mbit = one->ifa_flags & IFF_POINTOPOINT ? TUNNEL_MBIT : 0;
    interface->index = if_nametoindex(interface->name);
    if (!interface->index && errno != ENODEV)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot look up the interface %s: %s", interface->name,
                        errno_text(errno));
    return KVF_OK;
}

/* The caller frees the entries, even on failure. */
static kvf_status list_candidates(int family, struct candidates *candidates)
{
    *candidates = (struct candidates){0};
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot list the network interfaces: %s",
                        errno_text(errno));
    size_t count = 1;
    for (const struct ifaddrs *one = all; one; one = one->ifa_next)
        count++;
    candidates->entries = calloc(count, sizeof *candidates->entries);
    kvf_status status = candidates->entries ? KVF_OK : FAIL_NO_MEMORY("the network interfaces");
    for (const struct ifaddrs *one = all; !status && one; one = one->ifa_next) {
        if (is_usable(one, family))
            status = describe(one, &candidates->entries[candidates->count++]);
    }
    freeifaddrs(all);
    return status;
}

static struct word without_label(const char *name)
{
    return (struct word){name, (int)strcspn(name, ":")};
}

static bool is_named(const struct interface *interface, struct word name)
{
    char text[ADDRESS_TEXT_BYTES];
    struct word device = without_label(interface->name);
    return word_is(name, interface->name) ||
           (name.length == device.length && !memcmp(name.text, device.text, (size_t)name.length)) ||
           word_is(name, address_text(&interface->address, text));
}

bool port_passes(const char *filter, const char *name, unsigned port)
{
    bool excludes = *filter == '^';
    filter += excludes;
    bool exact = *filter == '=';
    filter += exact;
    bool any = false;
    for (struct word word; next_word(&filter, ',', &word); any = true) {
        const char *colon = memchr(word.text, ':', (size_t)word.length);
        size_t length = colon ? (size_t)(colon - word.text) : (size_t)word.length;
        if (strncmp(name, word.text, length) == 0 && (!exact || !name[length]) &&
            (!colon || strtoul(colon + 1, NULL, 10) == port))
            return !excludes;
    }
    return excludes || !any;
}

bool names_include(const char *names, struct word name)
{
    for (struct word one; next_word(&names, ',', &one);) {
        if (one.length == name.length && !strncasecmp(one.text, name.text, (size_t)name.length))
            return true;
    }
    return false;
}

static void add_to_list(struct writer *list, const char *name)
{
    write_raw(list, name, strcspn(name, "\n"));
    write_raw(list, ",", 1);
}

/* `nic` is as in mlx5_0 or mlx5_0:1. IPoIB shares the NIC's PCI device, and RoCE names its
 * interfaces, VLANs and bonds included, in the table of GIDs. */
static void add_interfaces_of_nic(struct writer *list, struct word nic)
{
    const char *colon = memchr(nic.text, ':', (size_t)nic.length);
    int name_length = colon ? (int)(colon - nic.text) : nic.length;
    struct word port =
        colon ? (struct word){colon + 1, nic.length - name_length - 1} : (struct word){"*", 1};
    char path[256];
    snprintf(path, sizeof path, RDMA_NICS "/%.*s/device/net/*", name_length, nic.text);
    glob_t files = {0};
    list->failed |= glob(path, 0, NULL, &files) == GLOB_NOSPACE;
    for (size_t i = 0; i < files.gl_pathc; i++)
        add_to_list(list, strrchr(files.gl_pathv[i], '/') + 1);
    globfree(&files);

    snprintf(path, sizeof path, RDMA_NICS "/%.*s/ports/%.*s/gid_attrs/ndevs/*", name_length,
             nic.text, port.length, port.text);
    files = (glob_t){0};
    list->failed |= glob(path, 0, NULL, &files) == GLOB_NOSPACE;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char owner[IF_NAMESIZE + 1];
        read_text_file(owner, sizeof owner, "%s", files.gl_pathv[i]);
        add_to_list(list, owner);
    }
    globfree(&files);
}

/* The interfaces of the NICs in a list, with commas. NULL when out of memory. */
static char *resolve_nics(const char *names)
{
    struct writer list = {0};
    for (struct word name; next_word(&names, ',', &name);)
        add_interfaces_of_nic(&list, name);
    char *text = NULL;
    return writer_take_text(&list, &text) ? NULL : text;
}

bool names_a_nic(const char *names)
{
    for (struct word name; next_word(&names, ',', &name);) {
        char path[128];
        snprintf(path, sizeof path, RDMA_NICS "/%.*s", (int)strcspn(name.text, ":, "), name.text);
        if (*name.text != ':' && access(path, F_OK) == 0)
            return true;
    }
    return false;
}

/* `of_nics` is NULL, or from resolve_nics(). */
static bool passes(const struct interface_filter *filter, const char *of_nics,
                   const struct interface *interface)
{
    const char *names = filter->names;
    bool excludes = filter->syntax != FILTER_OPTION && *names == '^';
    names += excludes;
    bool by_prefix = filter->syntax == FILTER_UCCL && *names != '=';
    names += filter->syntax == FILTER_UCCL && !by_prefix;
    for (struct word name; next_word(&names, ',', &name);) {
        if (is_named(interface, name) ||
            (by_prefix && strncmp(interface->name, name.text, (size_t)name.length) == 0))
            return !excludes;
    }
    return names_include(of_nics, without_label(interface->name)) != excludes;
}

static bool confines(const struct interface_filter *filter)
{
    const char *names = filter->names;
    return next_word(&names, ',', &(struct word){0}) && !names_include(filter->names, ALL);
}

/* Returns whether any of the filters counted. */
static bool apply(const struct interface_filter *filters, size_t count, bool by_nic,
                  struct candidates *candidates)
{
    bool counted = false;
    for (const struct interface_filter *filter = filters; filter < filters + count; filter++) {
        if (!confines(filter)) {
            counted |= filter->syntax == FILTER_OPTION && names_include(filter->names, ALL);
            continue;
        }
        char *of_nics = NULL;
        bool excludes = *filter->names == '^';
        if (filter->syntax == FILTER_UCX && (by_nic || excludes)) {
            of_nics = resolve_nics(filter->names + excludes);
            candidates->lacked_memory |= !of_nics;
        }
        size_t kept = 0;
        for (size_t i = 0; i < candidates->count; i++) {
            if (passes(filter, of_nics, &candidates->entries[i]))
                candidates->entries[kept++] = candidates->entries[i];
        }
        free(of_nics);
        if (kept) {
            candidates->is_confined |= kept < candidates->count || !excludes;
            candidates->count = kept;
            counted = true;
        }
    }
    return counted;
}

/* A mistake in a backend's own setting must not pass because another setting is right. */
static kvf_status check_own(const char *backend, const struct interface_filter *filter,
                            const struct candidates *candidates)
{
    if (!confines(filter) || filter->syntax == FILTER_UCX)
        return KVF_OK;
    if (filter->syntax == FILTER_UCCL) {
        for (size_t i = 0; i < candidates->count; i++) {
            if (passes(filter, NULL, &candidates->entries[i]))
                return KVF_OK;
        }
        return KVF_FAIL(KVF_ERR_BACKEND, "%s is '%s', and no such interface is up", filter->setting,
                        filter->names);
    }
    const char *names = filter->names;
    for (struct word name; next_word(&names, ',', &name);) {
        size_t i = 0;
        while (i < candidates->count && !is_named(&candidates->entries[i], name))
            i++;
        if (i == candidates->count)
            return KVF_FAIL(KVF_ERR_BACKEND,
                            "%s of backend %s names '%.*s', which is not up here with a usable "
                            "address",
                            filter->setting, backend, name.length, name.text);
    }
    return KVF_OK;
}

static kvf_status check_none_confines(const char *backend, const struct interface_filter *filters,
                                      size_t count)
{
    for (const struct interface_filter *filter = filters; filter < filters + count; filter++) {
        if (confines(filter))
            return KVF_FAIL(KVF_ERR_UNSUPPORTED,
                            "no peer could reach backend %s: %s is '%s', which leaves no interface "
                            "that is up with an IP address. Name one there, or in "
                            "KVFERRY_TCP_INTERFACES",
                            backend, filter->setting, filter->names);
    }
    return KVF_OK;
}

#define SHARED_FILTERS 5

/* The variables of all backends. Returns how many of them confine. */
static size_t read_shared(struct interface_filter shared[SHARED_FILTERS])
{
    static const struct interface_filter all[SHARED_FILTERS] = {
        {"KVFERRY_TCP_INTERFACES", NULL, FILTER_OPTION},
        {"KVFERRY_SPRAY_INTERFACES", NULL, FILTER_OPTION},
        {"KVFERRY_UCX_DEVICE_LIST", NULL, FILTER_UCX},
        {"UCX_NET_DEVICES", NULL, FILTER_UCX},
        {"UCCL_SOCKET_IFNAME", NULL, FILTER_UCCL},
    };
    size_t count = 0;
    for (size_t i = 0; i < SHARED_FILTERS; i++) {
        shared[count] = all[i];
        shared[count].names = getenv(all[i].setting);
        count += confines(&shared[count]);
    }
    return count;
}

static kvf_status narrow(const char *backend, const struct interface_filter *own, size_t own_count,
                         struct candidates *candidates, bool *is_own_choice)
{
    struct interface_filter shared[SHARED_FILTERS];
    size_t shared_count = read_shared(shared);
    for (int by_nic = 0; by_nic < 2; by_nic++) {
        bool own_counts = apply(own, own_count, by_nic, candidates);
        *is_own_choice = own_counts && !by_nic;
        if (own_counts || apply(shared, shared_count, by_nic, candidates))
            return KVF_OK;
    }
    kvf_status status = check_none_confines(backend, own, own_count);
    return status ? status : check_none_confines(backend, shared, shared_count);
}

/* The routing table has one interface for a subnet, so a second one there is of use only if it is
 * bound. The first stays free, to take packets that ARP has led to either. */
static void decide_binding(struct interfaces *found)
{
    for (struct interface *one = found->entries; one < found->entries + found->count; one++) {
        one->is_bound = found->is_confined;
        for (const struct interface *earlier = found->entries; earlier < one; earlier++)
            one->is_bound |= !earlier->is_bound && earlier->index && earlier->index != one->index &&
                             interface_has_neighbour(earlier, &one->address);
    }
}

/* Returns -1 where the kernel does not tell. */
static int read_attribute(const struct interface *interface, const char *name)
{
    char text[24];
    struct word device = without_label(interface->name);
    read_text_file(text, sizeof text, "/sys/class/net/%.*s/%s", device.length, device.text, name);
    long long value = *text ? strtoll(text, NULL, 10) : -1;
    return value >= 0 && value < INT_MAX ? (int)value : -1;
}

static void read_link(struct interface *interface)
{
    int speed = interface->index && !interface->speed_mbit ? read_attribute(interface, "speed") : 0;
    if (speed > 0)
        interface->speed_mbit = (uint32_t)speed;
    interface->node = interface->index ? read_attribute(interface, "device/numa_node") : NO_NODE;
}

static kvf_status choose(const char *backend, const char *ip_version,
                         const struct interface_filter *own, size_t own_count,
                         kvf_status if_none_is_up, struct interfaces *found)
{
    int family = AF_UNSPEC;
    if (strcmp(ip_version, "any") != 0)
        family = strcmp(ip_version, "4") == 0 ? AF_INET : AF_INET6;
    struct candidates candidates;
    kvf_status status = list_candidates(family, &candidates);
    for (size_t i = 0; !status && i < own_count; i++)
        status = check_own(backend, &own[i], &candidates);
    if (!status && !candidates.count)
        status =
            KVF_FAIL(if_none_is_up, "no network interface is up with IP version %s", ip_version);
    if (!status)
        status = narrow(backend, own, own_count, &candidates, &found->is_own_choice);
    if (candidates.lacked_memory)
        status = FAIL_NO_MEMORY("the interfaces of a NIC");
    if (!status) {
        if (candidates.count > MAX_ADDRESSES)
            kvf_log(KVF_LOG_WARN,
                    "%s uses %d of this host's %zu addresses; choose with `interfaces`", backend,
                    MAX_ADDRESSES, candidates.count);
        found->is_confined = candidates.is_confined;
        found->count = min_u64(candidates.count, MAX_ADDRESSES);
        memcpy(found->entries, candidates.entries, found->count * sizeof *found->entries);
        decide_binding(found);
        for (size_t i = 0; i < found->count; i++)
            read_link(&found->entries[i]);
    }
    free(candidates.entries);
    return status;
}

kvf_status interfaces_choose(const char *backend, const char *ip_version,
                             const struct interface_filter *own, size_t own_count,
                             struct interfaces *found)
{
    return choose(backend, ip_version, own, own_count, KVF_ERR_BACKEND, found);
}

kvf_status interfaces_for_service(const char *service, const struct interface_filter *own,
                                  struct interfaces *found)
{
    struct interface_filter shared[SHARED_FILTERS];
    bool tcp_takes_all = names_include(getenv("KVFERRY_TCP_INTERFACES"), ALL);
    *found = (struct interfaces){.is_own_choice = own->syntax == FILTER_OPTION &&
                                                  names_include(own->names, ALL)};
    if (!confines(own) && (found->is_own_choice || tcp_takes_all || !read_shared(shared)))
        return KVF_OK;
    /* An agent that only stores needs no interface, so its ports keep to loopback. */
    kvf_status status = choose(service, "any", own, 1, KVF_ERR_UNSUPPORTED, found);
    found->is_confined |= status == KVF_ERR_UNSUPPORTED;
    return status == KVF_ERR_UNSUPPORTED ? KVF_OK : status;
}

void interfaces_unite(struct interfaces *ours, const struct interfaces *theirs)
{
    ours->is_confined &= theirs->is_confined;
    for (size_t i = 0; i < theirs->count && ours->count < MAX_ADDRESSES; i++) {
        if (!interfaces_find(ours, &theirs->entries[i].address))
            ours->entries[ours->count++] = theirs->entries[i];
    }
}

bool interfaces_inherit(struct interfaces *ours, const struct interfaces *theirs)
{
    if (ours->is_own_choice || !theirs->is_confined)
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < ours->count; i++) {
        if (interfaces_find(theirs, &ours->entries[i].address))
            ours->entries[kept++] = ours->entries[i];
    }
    if (!kept || (kept == ours->count && ours->is_confined))
        return false;
    ours->count = kept;
    ours->is_confined = true;
    decide_binding(ours);
    return true;
}

kvf_status interfaces_list(struct writer *lines)
{
    struct candidates all;
    kvf_status status = list_candidates(AF_UNSPEC, &all);
    for (size_t i = 0; !status && i < all.count; i++) {
        const struct interface *one = &all.entries[i];
        char address[ADDRESS_TEXT_BYTES];
        const char *parts[] = {one->name, " ", address_text(&one->address, address), "\n"};
        for (size_t part = 0; part < COUNT_OF(parts); part++)
            write_raw(lines, parts[part], strlen(parts[part]));
    }
    free(all.entries);
    return status;
}

const struct interface *interfaces_find(const struct interfaces *interfaces,
                                        const union ip_address *address)
{
    for (size_t i = 0; i < interfaces->count; i++) {
        if (address_same_host(&interfaces->entries[i].address, address))
            return &interfaces->entries[i];
    }
    return NULL;
}

bool interface_has_neighbour(const struct interface *interface, const union ip_address *address)
{
    return address_same_subnet(&interface->address, address, &interface->mask);
}

void socket_bind_device(int fd, unsigned device)
{
    static atomic_bool warned;
    unsigned bound = 0;
    if (!device)
        return;
    getsockopt(fd, SOL_SOCKET, SO_BINDTOIFINDEX, &bound, &(socklen_t){sizeof bound});
    if (!bound && setsockopt(fd, SOL_SOCKET, SO_BINDTOIFINDEX, &device, sizeof device) &&
        !atomic_exchange(&warned, true))
        kvf_log(KVF_LOG_WARN,
                "cannot bind a socket to its interface (%s), so the routing table chooses the way. "
                "That takes Linux 5.7, or CAP_NET_RAW",
                errno_text(errno));
}
