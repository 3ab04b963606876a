/* Finds the RDMA cards, their addresses, and whether they have UC. */
#include "backends/spray/verbs/hardware.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

static int gid_merit(const struct ibv_gid_entry *entry)
{
    const struct in6_addr *address = (const void *)&entry->gid;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return 1;
    if (IN6_IS_ADDR_LINKLOCAL(address))
        return 2;
    return IN6_IS_ADDR_V4MAPPED(address) ? 4 : 3;
}

static kvf_status choose_gid(struct card *card, unsigned wanted, int table_length)
{
    int best = 0;
    for (unsigned i = 0; i < min_u64((uint64_t)table_length, ANY_GID); i++) {
        struct ibv_gid_entry entry;
        if ((wanted != ANY_GID && i != wanted) ||
            ibv.query_gid(card->context, card->port, i, &entry, 0, sizeof entry) ||
            gid_merit(&entry) <= best)
            continue;
        best = gid_merit(&entry);
        card->gid_index = (uint8_t)i;
        card->address.gid = entry.gid;
    }
    return best ? KVF_OK
                : KVF_FAIL(KVF_ERR_BACKEND, "%s has no such address as gid_index asks for",
                           card->name);
}

/* Some makers' cards have only RC, and EFA has neither. */
static bool has_pairs_of(const struct card *card, enum ibv_qp_type type)
{
    struct ibv_cq *completions = ibv.create_cq(card->context, 2, NULL, NULL, 0);
    struct ibv_srq *receives = ibv.create_srq(
        card->domain, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
    struct ibv_qp_init_attr wanted = {.send_cq = completions,
                                      .recv_cq = completions,
                                      .srq = receives,
                                      .cap = {.max_send_wr = 1, .max_send_sge = 1},
                                      .qp_type = type};
    struct ibv_qp *pair = completions && receives ? ibv.create_qp(card->domain, &wanted) : NULL;
    if (pair)
        ibv.destroy_qp(pair);
    if (receives)
        ibv.destroy_srq(receives);
    if (completions)
        ibv.destroy_cq(completions);
    return pair != NULL;
}

static void close_card(struct card *card)
{
    if (card->domain)
        ibv.dealloc_pd(card->domain);
    if (card->context)
        ibv.close_device(card->context);
}

static kvf_status open_card(struct card *card, struct ibv_device *device, unsigned gid_index)
{
    struct ibv_port_attr port;
    memset(&port, 0, sizeof port);
    snprintf(card->name, sizeof card->name, "%s", device->name);
    if (device->transport_type != IBV_TRANSPORT_IB)
        return KVF_FAIL(KVF_ERR_BACKEND, "%s is neither InfiniBand nor RoCE", card->name);
    kvf_rdma_open_begin();
    card->context = ibv.open_device(device);
    kvf_rdma_open_end();
    card->domain = card->context ? ibv.alloc_pd(card->context) : NULL;
    if (!card->domain || fcntl(card->context->async_fd, F_SETFL, O_NONBLOCK))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot open %s", card->name);
    if (ibv.query_port(card->context, card->port, &port) || port.state != IBV_PORT_ACTIVE)
        return KVF_FAIL(KVF_ERR_BACKEND, "port %u of %s is not active", card->port, card->name);
    if (!has_pairs_of(card, IBV_QPT_RC))
        return KVF_FAIL(KVF_ERR_BACKEND, "%s has no RC queue pairs with shared receiving",
                        card->name);
    /* A virtual function of an InfiniBand card shares its LID. */
    card->needs_global_route =
        port.link_layer == IBV_LINK_LAYER_ETHERNET || (port.flags & IBV_QPF_GRH_REQUIRED);
    card->address.lid = port.lid;
    card->address.mtu = (uint8_t)port.active_mtu;
    return choose_gid(card, gid_index, port.gid_tbl_len);
}

static unsigned count_ports(struct ibv_device *device)
{
    struct ibv_context *context = ibv.open_device(device);
    struct ibv_device_attr about = {.phys_port_cnt = 1}; /* opening that one then says why not */
    if (context) {
        ibv.query_device(context, &about);
        ibv.close_device(context);
    }
    return about.phys_port_cnt;
}

static void add_ports(struct cards *cards, struct ibv_device *device)
{
    for (unsigned port = 1, count = count_ports(device); port <= count; port++) {
        struct card card = {.port = (uint8_t)port};
        if (!name_passes(cards->settings->devices, device->name, port))
            continue;
        if (cards->count == MOST_CARDS) {
            kvf_log(KVF_LOG_WARN, "SPRAY uses %d cards and leaves out %s; choose with `devices`",
                    MOST_CARDS, device->name);
        } else if (open_card(&card, device, cards->settings->gid_index) == KVF_OK) {
            size_t used = strlen(cards->names);
            snprintf(cards->names + used, sizeof cards->names - used, "%s%.20s", used ? "+" : "",
                     card.name);
            cards->entries[cards->count++] = card;
        } else {
            kvf_log(KVF_LOG_INFO, "SPRAY leaves out a card: %s", kvf_last_error());
            close_card(&card);
        }
    }
}

static enum wire best_wire(const struct cards *cards)
{
    for (unsigned i = 0; cards->settings->wire != WIRE_RC; i++) {
        if (i == cards->count)
            return WIRE_UC;
        if (!has_pairs_of(&cards->entries[i], IBV_QPT_UC)) {
            kvf_log(KVF_LOG_WARN, "SPRAY uses RC, since %s has no UC", cards->entries[i].name);
            break;
        }
    }
    return WIRE_RC;
}

static int by_name(const void *a, const void *b)
{
    return strverscmp((*(struct ibv_device *const *)a)->name,
                      (*(struct ibv_device *const *)b)->name);
}

/* Sorted, so that two alike hosts pair their cards rail by rail. */
static struct ibv_device **list_devices(void)
{
    int count = 0;
    struct ibv_device **devices = ibv.get_device_list(&count);
    if (devices)
        qsort((void *)devices, (size_t)count, sizeof(struct ibv_device *), by_name);
    return devices;
}

static kvf_status check_locked_memory(const struct spray_settings *settings, unsigned cards)
{
    size_t bytes = VERBS_BUFFER_BYTES * settings->workers * cards;
    if (verbs_may_lock(bytes))
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_BACKEND, "its queues need %zu MiB of locked memory; raise `ulimit -l`",
                    bytes / MIB);
}

kvf_status cards_open(const struct spray_settings *settings, struct cards **cards_out,
                      enum wire *wire_out)
{
    kvf_status status = verbs_load();
    if (!status) /* without any, a card would seem to have no queue pairs */
        status = check_locked_memory(settings, 1);
    if (status)
        return status;
    struct cards *cards = calloc(1, sizeof *cards);
    if (!cards)
        return FAIL_NO_MEMORY("the RDMA cards");
    cards->settings = settings;
    pthread_mutex_init(&cards->lock, NULL);
    struct ibv_device **devices = list_devices();
    kvf_set_error("libibverbs finds no card that option devices ('%s') names", settings->devices);
    for (size_t i = 0; devices && devices[i]; i++)
        add_ports(cards, devices[i]);
    if (devices)
        ibv.free_device_list(devices);
    if (!cards->count || check_locked_memory(settings, cards->count)) {
        cards_close(cards);
        return KVF_ERR_BACKEND;
    }
    *wire_out = best_wire(cards);
    *cards_out = cards;
    return KVF_OK;
}

void cards_close(struct cards *cards)
{
    if (!cards)
        return;
    for (unsigned i = 0; i < cards->count; i++)
        close_card(&cards->entries[i]);
    pthread_mutex_destroy(&cards->lock);
    free(cards->registrations.entries);
    free(cards);
}

uint32_t cards_packet_bytes(const struct cards *cards)
{
    uint64_t mtu = IBV_MTU_4096;
    for (unsigned i = 0; i < cards->count; i++)
        mtu = min_u64(mtu, cards->entries[i].address.mtu);
    return mtu_bytes(mtu);
}

const char *cards_names(const struct cards *cards)
{
    return cards->names;
}

void cards_list(struct writer *lines)
{
    struct ibv_device **devices = verbs_load() == KVF_OK ? list_devices() : NULL;
    for (size_t i = 0; devices && devices[i]; i++) {
        write_raw(lines, devices[i]->name, strlen(devices[i]->name));
        write_raw(lines, " RDMA\n", strlen(" RDMA\n"));
    }
    if (devices)
        ibv.free_device_list(devices);
}

/* No completion tells of these. Those of one queue pair end in its renewal anyway. */
static bool is_grave(enum ibv_event_type type)
{
    return type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
           type == IBV_EVENT_SRQ_ERR || type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_LID_CHANGE;
}

void cards_report_events(const struct cards *cards)
{
    for (const struct card *card = cards->entries; card < cards->entries + cards->count; card++) {
        for (struct ibv_async_event event; ibv.get_async_event(card->context, &event) == 0;) {
            kvf_log(is_grave(event.event_type) ? KVF_LOG_WARN : KVF_LOG_DEBUG,
                    "the RDMA card %s reports: %s", card->name,
                    ibv.event_type_str(event.event_type));
            ibv.ack_async_event(&event);
        }
    }
}
