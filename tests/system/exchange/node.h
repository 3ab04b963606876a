/* An agent with an exchange and some registered memory. */
#ifndef KVF_TESTS_NODE_H
#define KVF_TESTS_NODE_H

#include "support/testing.h"

#include <kvferry/exchange.h>

#define LOOPBACK "127.0.0.1"
#define PAGE_BYTES 4096

struct node {
    kvf_agent *agent;
    kvf_exchange *exchange;
    int port;
    char pages[2][PAGE_BYTES]; /* one registration each */
};

/* Fetches wait for TEST_TIMEOUT_MS unless the options say otherwise. */
struct node *node_join(const char *name, struct kvf_exchange_opts opts);
void node_leave(struct node *node);

struct kvf_desc node_page(const struct node *node, size_t page);
bool knows(const struct node *node, const char *peer);
bool knows_page(const struct node *node, const struct node *peer, size_t page);

/* Fetches and waits. */
kvf_status fetch(const struct node *node, const char *peer, const char *host, int port,
                 const char *label);
kvf_status send_page(const struct node *node, size_t page, uint32_t flags, const char *host,
                     int port, const char *label);
void expect_transfer(struct node *reader, struct node *owner);

#endif
