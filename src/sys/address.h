/* IP addresses, and the record of them that a port gives its peers. */
#ifndef KVF_SYS_ADDRESS_H
#define KVF_SYS_ADDRESS_H

#include "base/codec.h"

#include <netinet/in.h>

#define MAX_ADDRESSES 64
#define ADDRESS_TEXT_BYTES (INET6_ADDRSTRLEN + 8)

union ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* What a port tells its peers. */
struct address_record {
    uint64_t token;   /* random; tells it from whatever else may listen at one of its addresses */
    uint64_t network; /* the port's network_id() */
    size_t count;
    union ip_address addresses[MAX_ADDRESSES];
    struct {
        uint32_t index, speed_mbit; /* as in struct interface; 0 where it is not known */
    } nics[MAX_ADDRESSES];
};

socklen_t address_length(const union ip_address *address);
uint16_t address_port(const union ip_address *address);
void address_set_port(union ip_address *address, uint16_t port);
bool address_is_loopback(const union ip_address *address);
bool address_same_host(const union ip_address *a, const union ip_address *b);
bool address_same_subnet(const union ip_address *a, const union ip_address *b,
                         const union ip_address *mask);
/* Returns `text`. The port is left out when it is zero. */
const char *address_text(const union ip_address *address, char text[ADDRESS_TEXT_BYTES]);

void address_record_write(struct writer *writer, const struct address_record *record);
/* Lists its addresses with commas, as far as they fit. Returns `text`. */
const char *address_record_text(const struct address_record *record, char *text, size_t size);
bool address_record_read(struct kvf_bytes encoded, struct address_record *record);

#endif
