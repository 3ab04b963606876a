/* Keeps the peers' endpoints in a worker's address vectors. */
#include "backends/spray/wire/libfabric/dgram.h"

/* EFA knows an endpoint by its GID and QP number. Two addresses that differ only after those would
 * corrupt its address vector. */
#define EFA_ADDRESS_BYTES 18

/* A provider reads as many bytes as its own addresses have, or as the family says. */
static bool read_address(const struct dgram_endpoint *ours, struct kvf_bytes theirs,
                         struct dgram_address *address)
{
    const struct fi_info *info = ours->nic->info;
    if (theirs.length != ours->address.length ||
        (dgram_is_on_ip(info) &&
         memcmp(theirs.data, ours->address.bytes, sizeof(sa_family_t)) != 0))
        return false;
    *address = (struct dgram_address){.length = theirs.length};
    memcpy(address->bytes, theirs.data,
           info->addr_format == FI_ADDR_EFA ? EFA_ADDRESS_BYTES : theirs.length);
    return true;
}

static struct dgram_peer *find_or_add(struct dgram_port *dgram, const struct dgram_address *address)
{
    LIST_FOR_EACH (node, &dgram->peers) {
        struct dgram_peer *peer = CONTAINER_OF(node, struct dgram_peer, node);
        if (memcmp(peer->address.bytes, address->bytes, address->length) == 0)
            return peer;
    }
    struct dgram_peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    peer->address = *address;
    for (size_t i = 0; i < DGRAM_ENDPOINTS; i++)
        peer->in_av[i] = FI_ADDR_NOTAVAIL;
    list_append(&dgram->peers, &peer->node);
    return peer;
}

kvf_status dgram_peer_take(struct dgram_port *dgram, struct kvf_bytes address,
                           struct dgram_peer **peer_out)
{
    struct dgram_address checked;
    if (!read_address(dgram->endpoints, address, &checked))
        return KVF_FAIL(KVF_ERR_MISMATCH,
                        "the two sides' libfabric addresses are of different kinds; check the "
                        "options interfaces and ip_version of SPRAY on both");
    struct dgram_peer *peer = *peer_out = find_or_add(dgram, &checked);
    if (!peer)
        return FAIL_NO_MEMORY("a connection");
    peer->references++;
    for (unsigned i = 0; i < dgram->endpoint_count; i++) {
        if (peer->in_av[i] == FI_ADDR_NOTAVAIL &&
            fi_av_insert(dgram->endpoints[i].av, checked.bytes, 1, &peer->in_av[i], 0, NULL) != 1)
            peer->in_av[i] = FI_ADDR_NOTAVAIL;
    }
    return KVF_OK;
}

void dgram_peer_release(struct dgram_port *dgram, struct dgram_peer *peer)
{
    if (--peer->references)
        return;
    for (unsigned i = 0; i < dgram->endpoint_count; i++) {
        if (peer->in_av[i] != FI_ADDR_NOTAVAIL)
            fi_av_remove(dgram->endpoints[i].av, &peer->in_av[i], 1, 0);
    }
    list_remove(&peer->node);
    free(peer);
}
