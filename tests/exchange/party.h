/* An agent with an exchange and some registered memory. */
#ifndef KVF_TESTS_PARTY_H
#define KVF_TESTS_PARTY_H

#include "support/testing.h"

#include <kvferry/exchange.h>

#define LOOPBACK "127.0.0.1"
#define PAGE_BYTES 4096

#define eventually(condition)                                                                      \
    for (int waited_ms = 0; !(condition); waited_ms += 10, sleep_ms(10))                           \
    (waited_ms < PATIENCE_MS ? (void)0 : give_up(#condition, __FILE__, __LINE__))

struct party {
    kvf_agent *agent;
    kvf_exchange *exchange;
    int port;
    char pages[2][PAGE_BYTES]; /* one registration each */
};

/* Fetches wait for PATIENCE_MS unless the options say otherwise. */
struct party *party_join(const char *name, struct kvf_exchange_opts opts);
void party_leave(struct party *party);

struct kvf_desc party_page(const struct party *party, size_t page);
bool knows(const struct party *party, const char *peer);
bool knows_page(const struct party *party, const struct party *peer, size_t page);

/* Fetches and waits. */
kvf_status fetch(const struct party *party, const char *peer, const char *host, int port,
                 const char *label);
kvf_status send_page(const struct party *party, size_t page, uint32_t flags, const char *host,
                     int port, const char *label);
void expect_transfer(struct party *reader, struct party *owner);

/* A socket on a free loopback port. Until it listens, connections are refused. */
int bind_loopback(int *port_out);

#endif
