#include "party.h"

#include <netinet/in.h>

struct party *party_join(const char *name, struct kvf_exchange_opts opts)
{
    struct party *party = calloc(1, sizeof *party);
    require(party);
    party->agent = make_agent(name, NULL, "TCP", NULL);
    for (size_t page = 0; page < COUNT_OF(party->pages); page++)
        register_block(party->agent, party->pages[page], PAGE_BYTES);
    opts.size = sizeof opts;
    if (!opts.fetch_timeout_ms)
        opts.fetch_timeout_ms = PATIENCE_MS;
    expect_ok(kvf_exchange_create(party->agent, &opts, &party->exchange));
    party->port = kvf_exchange_port(party->exchange);
    return party;
}

void party_leave(struct party *party)
{
    kvf_exchange_destroy(party->exchange);
    kvf_agent_destroy(party->agent);
    free(party);
}

struct kvf_desc party_page(const struct party *party, size_t page)
{
    return block_at(party->pages[page], PAGE_BYTES);
}

bool knows(const struct party *party, const char *peer)
{
    return kvf_peer_check(party->agent, peer, KVF_MEM_DRAM, NULL, 0) != KVF_ERR_NOT_FOUND;
}

bool knows_page(const struct party *party, const struct party *peer, size_t page)
{
    struct kvf_desc desc = party_page(peer, page);
    return !kvf_peer_check(party->agent, kvf_agent_name(peer->agent), KVF_MEM_DRAM, &desc, 1);
}

kvf_status fetch(const struct party *party, const char *peer, const char *host, int port,
                 const char *label)
{
    kvf_status status = kvf_exchange_fetch(party->exchange, peer, host, port, label);
    return status ? status : kvf_exchange_wait(party->exchange, peer, 2 * PATIENCE_MS);
}

kvf_status send_page(const struct party *party, size_t page, uint32_t flags, const char *host,
                     int port, const char *label)
{
    struct kvf_desc desc = party_page(party, page);
    struct kvf_metadata_opts opts = {.size = sizeof opts,
                                     .flags = KVF_METADATA_PARTIAL | flags,
                                     .regions = &desc,
                                     .region_count = 1};
    return kvf_exchange_send(party->exchange, host, port, label, &opts);
}

void expect_transfer(struct party *reader, struct party *owner)
{
    static uint64_t seed;
    fill_random(owner->pages[0], PAGE_BYTES, ++seed);
    kvf_xfer *xfer = make_xfer(reader->agent, KVF_READ, party_page(reader, 0),
                               kvf_agent_name(owner->agent), party_page(owner, 0));
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    assert_memory_equal(reader->pages[0], owner->pages[0], PAGE_BYTES);
}

int bind_loopback(int *port_out)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0);
    require(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    require(!bind(fd, (struct sockaddr *)&address, length));
    require(!getsockname(fd, (struct sockaddr *)&address, &length));
    *port_out = ntohs(address.sin_port);
    return fd;
}
