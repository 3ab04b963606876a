#include "sys/address.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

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

void address_record_write(struct writer *writer, const struct address_record *record)
{
    write_u64(writer, record->token);
    write_u64(writer, record->network);
    for (size_t i = 0; i < record->count; i++) {
        write_u32(writer, address_port(&record->addresses[i]));
        write_bytes(writer, host_part(&record->addresses[i]));
        write_u32(writer, record->nics[i].index);
        write_u32(writer, record->nics[i].speed_mbit);
    }
}

const char *address_record_text(const struct address_record *record, char *text, size_t size)
{
    *text = '\0';
    for (size_t i = 0; i < record->count; i++) {
        char one[ADDRESS_TEXT_BYTES];
        size_t used = strlen(text);
        snprintf(text + used, size - used, "%s%s", i ? ", " : "",
                 address_text(&record->addresses[i], one));
    }
    return text;
}

bool address_record_read(struct kvf_bytes encoded, struct address_record *record)
{
    struct reader reader = {.data = encoded.data, .left = encoded.length};
    record->token = read_u64(&reader);
    record->network = read_u64(&reader);
    for (record->count = 0; reader.left && record->count < MAX_ADDRESSES; record->count++) {
        uint16_t port = htons((uint16_t)read_u32(&reader));
        struct kvf_bytes host = read_bytes(&reader);
        record->nics[record->count].index = read_u32(&reader);
        record->nics[record->count].speed_mbit = read_u32(&reader);
        union ip_address *address = &record->addresses[record->count];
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

bool address_same_subnet(const union ip_address *a, const union ip_address *b,
                         const union ip_address *mask)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    const uint8_t *bytes[] = {host_part(a).data, host_part(b).data, host_part(mask).data};
    for (size_t i = 0; i < host_part(a).length; i++) {
        if ((bytes[0][i] ^ bytes[1][i]) & bytes[2][i])
            return false;
    }
    return true;
}
