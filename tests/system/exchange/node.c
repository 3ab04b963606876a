#include "node.h"

#include <netinet/in.h>

struct node *node_join(const char *name, struct kvf_exchange_opts opts)
{
    struct node *node = calloc(1, sizeof *node);
    require(node);
    node->agent = make_agent(name, NULL, "TCP", NULL);
    for (size_t page = 0; page < COUNT_OF(node->pages); page++)
        register_block(node->agent, node->pages[page], PAGE_BYTES);
    opts.size = sizeof opts;
    if (!opts.fetch_timeout_ms)
        opts.fetch_timeout_ms = TEST_TIMEOUT_MS;
    expect_ok(kvf_exchange_create(node->agent, &opts, &node->exchange));
    node->port = kvf_exchange_port(node->exchange);
    return node;
}

void node_leave(struct node *node)
{
    kvf_exchange_destroy(node->exchange);
    kvf_agent_destroy(node->agent);
    free(node);
}

struct kvf_desc node_page(const struct node *node, size_t page)
{
    return block_at(node->pages[page], PAGE_BYTES);
}

bool knows(const struct node *node, const char *peer)
{
    return kvf_peer_check(node->agent, peer, KVF_MEM_DRAM, NULL, 0) != KVF_ERR_NOT_FOUND;
}

bool knows_page(const struct node *node, const struct node *peer, size_t page)
{
    struct kvf_desc desc = node_page(peer, page);
    return !kvf_peer_check(node->agent, kvf_agent_name(peer->agent), KVF_MEM_DRAM, &desc, 1);
}

kvf_status fetch(const struct node *node, const char *peer, const char *host, int port,
                 const char *label)
{
    kvf_status status = kvf_exchange_fetch(node->exchange, peer, host, port, label);
    return status ? status : kvf_exchange_wait(node->exchange, peer, 2 * TEST_TIMEOUT_MS);
}

kvf_status send_page(const struct node *node, size_t page, uint32_t flags, const char *host,
                     int port, const char *label)
{
    struct kvf_desc desc = node_page(node, page);
    struct kvf_metadata_opts opts = {.size = sizeof opts,
                                     .flags = KVF_METADATA_PARTIAL | flags,
                                     .regions = &desc,
                                     .region_count = 1};
    return kvf_exchange_send(node->exchange, host, port, label, &opts);
}

void expect_transfer(struct node *reader, struct node *owner)
{
    static uint64_t seed;
    fill_random(owner->pages[0], PAGE_BYTES, ++seed);
    kvf_xfer *xfer = make_xfer(reader->agent, KVF_READ, node_page(reader, 0),
                               kvf_agent_name(owner->agent), node_page(owner, 0));
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    assert_memory_equal(reader->pages[0], owner->pages[0], PAGE_BYTES);
}
