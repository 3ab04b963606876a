/* The port numbers that a backend may listen on, and the addresses that it tells its peers. */
#ifndef KVF_SYS_PORT_RANGE_H
#define KVF_SYS_PORT_RANGE_H

#include "sys/interfaces.h"

#define MAX_ADVERTISED 4

struct port_range {
    const char *setting;  /* that gave it; static */
    uint16_t first, last; /* 0: the kernel picks */
};

/* KVFERRY_ADVERTISE_ADDRESS. */
struct advertised {
    struct port_range forwarded; /* KVFERRY_PORT_RANGE */
    size_t count;
    union ip_address addresses[MAX_ADVERTISED]; /* a port stands for the first of `forwarded` */
};

/* Reads a backend's own setting, or KVFERRY_PORT_RANGE where its text is NULL or empty. */
kvf_status port_range_read(const char *setting, const char *text, struct port_range *range_out);

struct listen_ops {
    const char *protocol, *demand; /* for messages; the second says what takes a port */
    /* Listens at the address, and fills in its port if that is zero. Returns zero or an errno. */
    int (*add)(void *context, union ip_address *address);
    void (*clear)(void *context); /* closes all that were added */
};

/* Listens on every interface with one port number. Skips an address that cannot be bound, such as a
 * tentative IPv6 one, but fails if that leaves only loopback. KVF_ERR_LIMIT: no number is free. */
kvf_status port_range_listen(const struct port_range *range, const struct interfaces *interfaces,
                             const struct listen_ops *ops, void *context);

kvf_status advertised_read(struct advertised *advertised_out);
/* The port by which peers reach one of ours, at the first advertised address. */
uint16_t advertised_port(const struct advertised *advertised, uint16_t port);
/* Replaces all but the loopback addresses, unless none is advertised. */
void advertised_apply(const struct advertised *advertised, struct address_record *record);

#endif
