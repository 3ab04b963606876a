/* This host's IP addresses, and the order in which to try a peer's. */
#ifndef KVF_TCP_ADDRESS_H
#define KVF_TCP_ADDRESS_H

#include "base/codec.h"

#include <net/if.h>
#include <netinet/in.h>

#define MOST_ADDRESSES 64
#define ADDRESS_TEXT_BYTES (INET6_ADDRSTRLEN + 8)

union ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct interface {
    char name[IF_NAMESIZE];
    union ip_address address, mask;
};

struct interfaces {
    size_t count;
    struct interface entries[MOST_ADDRESSES];
};

/* What a port tells its peers. */
struct port_card {
    uint64_t token;   /* random; tells it from whatever else may listen at one of its addresses */
    uint64_t network; /* its network_id() */
    size_t count;
    union ip_address addresses[MOST_ADDRESSES];
};

/* Those that are up. `wanted` lists names or addresses, or is empty; family may be AF_UNSPEC. */
kvf_status interfaces_find(const char *wanted, int family, struct interfaces *found);

socklen_t address_length(const union ip_address *address);
/* Returns `text`. The port is left out when it is zero. */
const char *address_text(const union ip_address *address, char text[ADDRESS_TEXT_BYTES]);

void card_write(struct writer *writer, const struct port_card *card);
bool card_read(struct kvf_bytes encoded, struct port_card *card);

/* Puts the likeliest addresses first, and drops those that cannot lead to the peer. */
void card_rank(struct port_card *card, const struct interfaces *ours, uint64_t our_network);

#endif
