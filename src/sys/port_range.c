#include "sys/port_range.h"

#include "base/error.h"
#include "base/settings.h"
#include "base/util.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define RANGE_SETTING "KVFERRY_PORT_RANGE"
#define ADVERTISE_SETTING "KVFERRY_ADVERTISE_ADDRESS"
#define KERNEL_PICKS 64 /* its pick for one address may be taken on another */

static bool take_port(const char **text, uint16_t *port_out)
{
    char *end;
    unsigned long number = strtoul(*text, &end, 10);
    bool is_valid = isdigit((unsigned char)**text) && number <= UINT16_MAX;
    *text = end;
    *port_out = (uint16_t)number;
    return is_valid;
}

static kvf_status parse_range(const char *setting, const char *text, kvf_status if_wrong,
                              struct port_range *range)
{
    *range = (struct port_range){.setting = setting};
    if (!text || !*text)
        return KVF_OK;
    const char *rest = text;
    bool is_valid = take_port(&rest, &range->first);
    range->last = range->first;
    if (is_valid && *rest == '-') {
        rest++;
        is_valid = take_port(&rest, &range->last);
    }
    if (!is_valid || *rest || range->first > range->last)
        return KVF_FAIL(if_wrong, "%s is '%s'; it takes a port, or a range as in 5000-5100",
                        setting, text);
    if (range->last && !range->first)
        range->first = 1;
    return KVF_OK;
}

kvf_status port_range_read(const char *setting, const char *text, struct port_range *range_out)
{
    if (text && *text)
        return parse_range(setting, text, KVF_ERR_BACKEND, range_out);
    char *shared = NULL;
    kvf_status status = kvf_setting(RANGE_SETTING, &shared);
    if (!status)
        status = setting_blame(RANGE_SETTING,
                               parse_range(RANGE_SETTING, shared, KVF_ERR_INVALID, range_out));
    free(shared);
    return status;
}

kvf_status kvf_setting_port_range(uint16_t *first_out, uint16_t *last_out)
{
    if (!first_out || !last_out)
        return KVF_FAIL(KVF_ERR_INVALID, "first_out or last_out is NULL");
    struct port_range range;
    kvf_status status = port_range_read(NULL, NULL, &range);
    if (!status) {
        *first_out = range.first;
        *last_out = range.last;
    }
    return status;
}

/* Two interfaces may have one address. */
static bool is_repeat(const struct interfaces *interfaces, size_t index)
{
    const struct interface *one = &interfaces->entries[index];
    return interfaces_find(interfaces, &one->address) != one;
}

/* Returns false if the port is taken on some address. */
static bool try_port(uint16_t *port, const struct interfaces *interfaces,
                     const struct listen_ops *ops, void *context, int errors[MAX_ADDRESSES])
{
    for (size_t i = 0; i < interfaces->count; i++) {
        union ip_address address = interfaces->entries[i].address;
        address_set_port(&address, *port);
        errors[i] = is_repeat(interfaces, i) ? 0 : ops->add(context, &address);
        if (errors[i] == EADDRINUSE) {
            ops->clear(context);
            return false;
        }
        *port = errors[i] ? *port : address_port(&address);
    }
    return true;
}

static kvf_status judge(uint16_t port, const struct interfaces *interfaces, const char *protocol,
                        const int errors[MAX_ADDRESSES])
{
    bool has_any = false;
    bool has_network = false;
    bool wants_network = false;
    for (size_t i = 0; i < interfaces->count; i++) {
        if (is_repeat(interfaces, i))
            continue;
        union ip_address address = interfaces->entries[i].address;
        bool is_network = !address_is_loopback(&address);
        wants_network |= is_network;
        has_network |= is_network && !errors[i];
        has_any |= !errors[i];
        if (!errors[i])
            continue;
        char text[ADDRESS_TEXT_BYTES];
        address_set_port(&address, port);
        kvf_set_error("cannot listen for %s on %s: %s", protocol, address_text(&address, text),
                      errno_text(errors[i]));
        kvf_log(KVF_LOG_WARN, "%s", kvf_last_error());
    }
    return has_any && has_network == wants_network ? KVF_OK : KVF_ERR_BACKEND;
}

kvf_status port_range_listen(const struct port_range *range, const struct interfaces *interfaces,
                             const struct listen_ops *ops, void *context)
{
    /* Twice round, since two processes that try a port at the same moment can both fail. */
    unsigned count = range->last - range->first + 1U;
    unsigned attempts = range->first ? 2 * count : KERNEL_PICKS;
    for (unsigned i = 0; i < attempts; i++) {
        uint16_t port = (uint16_t)(range->first + i % count);
        int errors[MAX_ADDRESSES];
        if (try_port(&port, interfaces, ops, context, errors))
            return judge(port, interfaces, ops->protocol, errors);
    }
    if (!range->first)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot listen for %s: %s", ops->protocol,
                        errno_text(EADDRINUSE));
    return KVF_FAIL(KVF_ERR_LIMIT,
                    "all ports from %u to %u are taken, and %s needs one for %s. Widen %s",
                    range->first, range->last, ops->demand, ops->protocol, range->setting);
}

/* As in 10.0.0.1, 10.0.0.1:7000, fd00::1 or [fd00::1]:7000. */
static bool parse_address(struct word word, union ip_address *address)
{
    char text[ADDRESS_TEXT_BYTES];
    if (snprintf(text, sizeof text, "%.*s", word.length, word.text) >= (int)sizeof text)
        return false;
    *address = (union ip_address){.v6.sin6_family = AF_INET6};
    if (inet_pton(AF_INET6, text, &address->v6.sin6_addr) == 1)
        return true;
    bool is_v6 = *text == '[';
    char *end = text + strcspn(text, is_v6 ? "]" : ":");
    if (is_v6 && !*end)
        return false;
    const char *rest = end + is_v6;
    uint16_t port = 0;
    if (*rest == ':') {
        rest++;
        if (!take_port(&rest, &port) || !port)
            return false;
    }
    if (*rest)
        return false;
    *end = '\0';
    address->any.sa_family = is_v6 ? AF_INET6 : AF_INET;
    address_set_port(address, port);
    return is_v6 ? inet_pton(AF_INET6, text + 1, &address->v6.sin6_addr) == 1
                 : inet_pton(AF_INET, text, &address->v4.sin_addr) == 1;
}

static kvf_status add_advertised(struct advertised *advertised, struct word word)
{
    if (advertised->count == MAX_ADVERTISED)
        return KVF_FAIL(KVF_ERR_INVALID, ADVERTISE_SETTING " has over %d addresses",
                        MAX_ADVERTISED);
    const struct port_range *range = &advertised->forwarded;
    union ip_address *address = &advertised->addresses[advertised->count++];
    union ip_address wildcard = {.v6 = {0}};
    bool is_parsed = parse_address(word, address);
    wildcard.any.sa_family = address->any.sa_family;
    const char *fault = NULL;
    if (!is_parsed)
        fault = "it takes IP addresses, as in 10.0.0.1, 10.0.0.1:7000 or [fd00::1]:7000";
    else if (address_is_loopback(address) || address_same_host(address, &wildcard))
        fault = "no other host can connect to that";
    else if (address_port(address) && !range->first)
        fault = "its port stands for the first of " RANGE_SETTING ", which is not set";
    else if (address_port(address) + (range->last - range->first) > UINT16_MAX)
        fault = "from that port on, " RANGE_SETTING " would end past 65535";
    return fault ? KVF_FAIL(KVF_ERR_INVALID, ADVERTISE_SETTING " has '%.*s'; %s", word.length,
                            word.text, fault)
                 : KVF_OK;
}

kvf_status advertised_read(struct advertised *advertised_out)
{
    *advertised_out = (struct advertised){0};
    char *text = NULL;
    kvf_status status = port_range_read(NULL, NULL, &advertised_out->forwarded);
    if (!status)
        status = kvf_setting(ADVERTISE_SETTING, &text);
    const char *list = text;
    for (struct word word; !status && next_word(&list, ',', &word);)
        status = setting_blame(ADVERTISE_SETTING, add_advertised(advertised_out, word));
    free(text);
    return status;
}

static uint16_t port_at(const struct advertised *advertised, size_t index, uint16_t port)
{
    const struct port_range *range = &advertised->forwarded;
    uint16_t base = address_port(&advertised->addresses[index]);
    return base && port >= range->first && port <= range->last
               ? (uint16_t)(base + port - range->first)
               : port;
}

uint16_t advertised_port(const struct advertised *advertised, uint16_t port)
{
    return advertised->count ? port_at(advertised, 0, port) : port;
}

void advertised_apply(const struct advertised *advertised, struct address_record *record)
{
    if (!advertised->count || !record->count)
        return;
    uint16_t port = address_port(record->addresses);
    size_t count = 0;
    for (size_t i = 0; i < record->count && count < MAX_ADDRESSES - MAX_ADVERTISED; i++) {
        if (address_is_loopback(&record->addresses[i]))
            record->addresses[count++] = record->addresses[i];
    }
    for (size_t i = 0; i < advertised->count; i++) {
        record->addresses[count] = advertised->addresses[i];
        address_set_port(&record->addresses[count++], port_at(advertised, i, port));
    }
    record->count = count;
    memset(record->nics, 0, sizeof record->nics);
}
