/* This host's IP addresses, and the order in which to try a peer's. */
#ifndef KVF_SYS_ADDRESS_H
#define KVF_SYS_ADDRESS_H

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

/* Those that are up, and that the backend's options `interfaces` and `ip_version` allow. */
kvf_status interfaces_choose(const char *backend, const kvf_options *options,
                             struct interfaces *found);
/* All that are up, one to a line. */
kvf_status interfaces_list(struct writer *lines);

socklen_t address_length(const union ip_address *address);
uint16_t address_port(const union ip_address *address);
void address_set_port(union ip_address *address, uint16_t port);
bool address_is_loopback(const union ip_address *address);
bool address_same_host(const union ip_address *a, const union ip_address *b);
/* Returns `text`. The port is left out when it is zero. */
const char *address_text(const union ip_address *address, char text[ADDRESS_TEXT_BYTES]);

void card_write(struct writer *writer, const struct port_card *card);
bool card_read(struct kvf_bytes encoded, struct port_card *card);

/* Puts the likeliest addresses first, and drops those that cannot lead to the peer. */
void card_rank(struct port_card *card, const struct interfaces *ours, uint64_t our_network);

#endif
