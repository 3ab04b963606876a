/* Finds the RDMA NICs, their GIDs, and whether they have UC. */
#include "backends/spray/wire/verbs/verbs.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

static int gid_rank(const struct ibv_gid_entry *entry)
{
    const struct in6_addr *address = (const void *)&entry->gid;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return 1;
    if (IN6_IS_ADDR_LINKLOCAL(address))
        return 2;
    return IN6_IS_ADDR_V4MAPPED(address) ? 4 : 3;
}

static kvf_status choose_gid(struct nic *nic, unsigned wanted, int table_length)
{
    int best = 0;
    for (unsigned i = 0; i < min_u64((uint64_t)table_length, ANY_GID); i++) {
        struct ibv_gid_entry entry;
        if ((wanted != ANY_GID && i != wanted) ||
            ibv.query_gid(nic->context, nic->port, i, &entry, 0, sizeof entry) ||
            gid_rank(&entry) <= best)
            continue;
        best = gid_rank(&entry);
        nic->gid_index = (uint8_t)i;
        nic->address.gid = entry.gid;
    }
    return best ? KVF_OK
                : KVF_FAIL(KVF_ERR_BACKEND, "%s has no such address as gid_index asks for",
                           nic->name);
}

/* Some NICs have only RC, and EFA has neither RC nor UC. */
static bool supports_qp_type(const struct nic *nic, enum ibv_qp_type type)
{
    struct ibv_cq *cq = ibv.create_cq(nic->context, 2, NULL, NULL, 0);
    struct ibv_srq *srq =
        ibv.create_srq(nic->pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
    struct ibv_qp_init_attr wanted = {.send_cq = cq,
                                      .recv_cq = cq,
                                      .srq = srq,
                                      .cap = {.max_send_wr = 1, .max_send_sge = 1},
                                      .qp_type = type};
    struct ibv_qp *qp = cq && srq ? ibv.create_qp(nic->pd, &wanted) : NULL;
    if (qp)
        ibv.destroy_qp(qp);
    if (srq)
        ibv.destroy_srq(srq);
    if (cq)
        ibv.destroy_cq(cq);
    return qp != NULL;
}

static void close_nic(struct nic *nic)
{
    if (nic->pd)
        ibv.dealloc_pd(nic->pd);
    if (nic->context)
        ibv.close_device(nic->context);
}

static kvf_status open_nic(struct nic *nic, struct ibv_device *device, unsigned gid_index)
{
    struct ibv_port_attr port;
    memset(&port, 0, sizeof port);
    snprintf(nic->name, sizeof nic->name, "%s", device->name);
    if (device->transport_type != IBV_TRANSPORT_IB)
        return KVF_FAIL(KVF_ERR_BACKEND, "%s is neither InfiniBand nor RoCE", nic->name);
    kvf_rdma_open_begin();
    nic->context = ibv.open_device(device);
    kvf_rdma_open_end();
    nic->pd = nic->context ? ibv.alloc_pd(nic->context) : NULL;
    if (!nic->pd || fcntl(nic->context->async_fd, F_SETFL, O_NONBLOCK))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot open %s", nic->name);
    if (ibv.query_port(nic->context, nic->port, &port) || port.state != IBV_PORT_ACTIVE)
        return KVF_FAIL(KVF_ERR_BACKEND, "port %u of %s is not active", nic->port, nic->name);
    if (!supports_qp_type(nic, IBV_QPT_RC))
        return KVF_FAIL(KVF_ERR_BACKEND, "%s has no RC queue pairs with shared receiving",
                        nic->name);
    nic->is_roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    /* A virtual function of an InfiniBand NIC shares its LID, and so needs a GRH. */
    nic->needs_grh = nic->is_roce || (port.flags & IBV_QPF_GRH_REQUIRED);
    nic->address.lid = port.lid;
    nic->address.lmc = nic->is_roce ? 0 : port.lmc;
    nic->address.mtu = (uint8_t)port.active_mtu;
    return choose_gid(nic, gid_index, port.gid_tbl_len);
}

/* Returns 1 for a device that cannot be opened, so that opening its port reports why. */
static unsigned count_ports(struct ibv_device *device)
{
    struct ibv_context *context = ibv.open_device(device);
    struct ibv_device_attr about = {.phys_port_cnt = 1};
    if (context) {
        ibv.query_device(context, &about);
        ibv.close_device(context);
    }
    return about.phys_port_cnt;
}

static void add_ports(struct nics *nics, const struct spray_settings *settings,
                      struct ibv_device *device)
{
    for (unsigned port = 1, count = count_ports(device); port <= count; port++) {
        struct nic nic = {.port = (uint8_t)port,
                          .ordering = settings->relaxed_ordering ? IBV_ACCESS_RELAXED_ORDERING : 0};
        if (!settings->devices_are_forced && !port_passes(settings->devices, device->name, port))
            continue;
        if (nics->count == MAX_NICS) {
            kvf_log(KVF_LOG_WARN, "SPRAY uses %d NICs and leaves out %s; choose with `devices`",
                    MAX_NICS, device->name);
        } else if (open_nic(&nic, device, settings->gid_index) == KVF_OK) {
            nics->locations[nics->count] = pci_locate_nic(nic.name);
            nics->entries[nics->count++] = nic;
        } else {
            kvf_log(KVF_LOG_INFO, "SPRAY leaves out a NIC: %s", kvf_last_error());
            close_nic(&nic);
        }
    }
}

static kvf_status check_locked_memory(const struct spray_settings *settings, unsigned nics)
{
    size_t bytes = VERBS_BUFFER_BYTES * settings->workers * min_u64(nics, MAX_CHANNEL_NICS);
    if (verbs_may_lock(bytes))
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_BACKEND, "its queues need %zu MiB of locked memory; raise `ulimit -l`",
                    bytes / MIB);
}

kvf_status nics_open(struct spray_backend *backend, const char **name)
{
    const struct spray_settings *settings = &backend->settings;
    kvf_status status = verbs_load();
    if (!status) /* without locked memory, a NIC would seem to have no QPs */
        status = check_locked_memory(settings, 1);
    if (status)
        return status;
    struct nics *nics = calloc(1, sizeof *nics);
    if (!nics)
        return FAIL_NO_MEMORY("the RDMA NICs");
    backend->wire_state = nics;
    pthread_mutex_init(&nics->lock, NULL);
    struct device_list list;
    if (devices_list(settings->devices_are_forced ? settings->devices : NULL, &list) == KVF_OK) {
        kvf_set_error("libibverbs finds no NIC that option devices ('%s') names",
                      settings->devices);
        for (size_t i = 0; i < list.count; i++)
            add_ports(nics, settings, list.devices[i]);
        nics->uses_affinity = settings->pcie_affinity && !list.is_forced;
        devices_free(&list);
    }
    if (!nics->count || check_locked_memory(settings, nics->count)) {
        nics_close(backend);
        return KVF_ERR_BACKEND;
    }
    nics->beside_gpus = (uint32_t)pci_beside_gpus(nics->locations, nics->count);
    for (unsigned i = 0; i < nics->count && strcmp(*name, "uc") == 0; i++) {
        if (!supports_qp_type(&nics->entries[i], IBV_QPT_UC)) {
            kvf_log(KVF_LOG_WARN, "SPRAY uses RC, since %s has no UC", nics->entries[i].name);
            *name = "rc";
        }
    }
    return KVF_OK;
}

void nics_close(struct spray_backend *backend)
{
    struct nics *nics = backend->wire_state;
    backend->wire_state = NULL;
    for (unsigned i = 0; i < nics->count; i++)
        close_nic(&nics->entries[i]);
    pthread_mutex_destroy(&nics->lock);
    free(nics->registrations.entries);
    free(nics);
}

/* No completion reports these events. Those of a single QP lead to its replacement anyway. */
static bool is_serious(enum ibv_event_type type)
{
    return type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
           type == IBV_EVENT_SRQ_ERR || type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_LID_CHANGE;
}

void nics_report_events(struct spray_port *port)
{
    const struct nics *nics = nics_of(port);
    for (const struct nic *nic = nics->entries; nic < nics->entries + nics->count; nic++) {
        for (struct ibv_async_event event; ibv.get_async_event(nic->context, &event) == 0;) {
            kvf_log(is_serious(event.event_type) ? KVF_LOG_WARN : KVF_LOG_DEBUG,
                    "the RDMA NIC %s reports: %s", nic->name, ibv.event_type_str(event.event_type));
            ibv.ack_async_event(&event);
        }
    }
}
