/* The wire between the engines and the simulated network. */
#include "simulation.h"

#include "support/testing.h"

#define BASE_PMTU 1200
#define FRAMING_BYTES 42 /* Ethernet, IP and UDP */
#define WRITE_CHUNK (32 * KIB)

struct simulation *simulation_open(struct topology topology, struct workload workload,
                                   uint64_t seed)
{
    struct simulation *simulation = calloc(1, sizeof *simulation);
    require(simulation);
    simulation->network.topology = topology;
    simulation->network.random = seed;
    simulation->network.now_ns = 1000000 * US;
    simulation->workload = workload;
    for (size_t i = 0; i < 2 * topology.hosts_per_leaf; i++) {
        simulation->hosts[i] = spray_host_open();
        require(simulation->hosts[i]);
    }
    return simulation;
}

void simulation_close(struct simulation *simulation)
{
    for (struct flow *flow = simulation->flows; simulation->flow_count--; flow++) {
        spray_close(flow->sender.conn);
        spray_close(flow->receiver.conn);
        free(flow->times_arrived);
        free(flow->cell_states);
    }
    for (size_t i = 0; i < MAX_HOSTS; i++)
        spray_host_close(simulation->hosts[i]);
    network_close(&simulation->network);
    free(simulation);
}

static void open_end(struct flow *flow, struct end *end, unsigned host)
{
    struct simulation *simulation = flow->simulation;
    const struct spray_config config = {
        .controller = spray_controller_named(simulation->workload.controller),
        .events = flow_events,
        .owner = end,
        .seed = random_below(&simulation->network.random, UINT32_MAX),
        .paths = SIMULATED_PATHS,
        .base_pmtu = BASE_PMTU,
        .max_pmtu = 8972,
        .write_chunk = simulation->workload.uses_writes ? WRITE_CHUNK : 0,
        .receive_buffer = 64 * MIB};
    require(config.controller);
    *end = (struct end){flow, host, spray_open(simulation->hosts[host], &config), SPRAY_NEVER};
    require(end->conn);
}

struct flow *simulation_connect(struct simulation *simulation, unsigned from, unsigned to)
{
    struct flow *flow = &simulation->flows[simulation->flow_count++];
    flow->simulation = simulation;
    open_end(flow, &flow->sender, from);
    open_end(flow, &flow->receiver, simulation->network.topology.hosts_per_leaf + to);
    return flow;
}

static uint64_t address_of(const struct spray_packet *packet)
{
    const struct rdma_write *write = CONTAINER_OF(packet->write, struct rdma_write, request);
    uint64_t address = write->address + packet->offset;
    for (size_t i = 0; i < packet->block; i++)
        address += write->lengths[i];
    return address;
}

static void transmit(struct end *end, unsigned path, const struct spray_packet *packet)
{
    struct flow *flow = end->flow;
    struct end *other = end == &flow->sender ? &flow->receiver : &flow->sender;
    uint32_t length = packet->write ? 0 : packet->header_length + packet->length;
    struct datagram *datagram = malloc(sizeof *datagram + length);
    require(datagram);
    *datagram =
        (struct datagram){.from = end->host,
                          .to = other->host,
                          .path = path,
                          .route = (uint64_t)end->host << 32 | other->host << 16 | path,
                          .end = other,
                          .length = length,
                          .wire_length = packet->write ? packet->length : length + FRAMING_BYTES,
                          .is_write = packet->write != NULL,
                          .immediate = (uint32_t)packet->number,
                          .generation = flow->generations[path],
                          .address = packet->write ? address_of(packet) : 0};
    if (!packet->write)
        memcpy(datagram->bytes, packet->header, packet->header_length);
    if (!packet->write && packet->length)
        memcpy(datagram->bytes + packet->header_length, packet->payload, packet->length);
    network_send(&flow->simulation->network, datagram);
}

static void reopen_fenced_paths(struct flow *flow)
{
    for (unsigned path = 0; flow->fences_due[0]; path++, flow->fences_due[0] >>= 1) {
        if (!(flow->fences_due[0] & 1))
            continue;
        spray_path_set_open(flow->sender.conn, path, false);
        flow->generations[path]++;
        spray_path_fenced(flow->sender.conn, path);
        spray_path_set_open(flow->sender.conn, path, true);
    }
}

static void pump(struct end *end)
{
    uint64_t now_ns = end->flow->simulation->network.now_ns;
    struct spray_burst burst;
    reopen_fenced_paths(end->flow);
    for (;;) {
        if (end == &end->flow->sender)
            flow_feed(end->flow);
        if (!spray_next_burst(end->conn, now_ns, &burst))
            break;
        for (size_t i = 0; i < burst.count; i++)
            transmit(end, burst.path, &burst.packets[i]);
    }
    end->due_ns = spray_deadline(end->conn);
    assert_true(end->due_ns > now_ns); /* or a real worker would spin */
}

static void grant(struct simulation *simulation, unsigned host)
{
    for (struct end *end;
         (end = spray_host_grant(simulation->hosts[host], simulation->network.now_ns));)
        pump(end);
}

static void receive(struct simulation *simulation, const struct datagram *datagram)
{
    struct end *end = datagram->end;
    if (datagram->is_write) {
        flow_receive_write(end->flow, datagram);
    } else {
        enum kvf_drop_reason dropped =
            spray_receive(end->conn, datagram->bytes, datagram->length, datagram->arrived_ns,
                          simulation->network.now_ns);
        assert_true(dropped == KVF_DROP_NONE || dropped == KVF_DROP_DUPLICATE);
        simulation->duplicates_dropped += dropped == KVF_DROP_DUPLICATE;
    }
    grant(simulation, end->host);
    pump(end);
}

/* Returns the earliest deadline that is left. */
static uint64_t serve_deadlines(struct simulation *simulation, bool *all_done_out)
{
    uint64_t now_ns = simulation->network.now_ns;
    uint64_t next_ns = SPRAY_NEVER;
    *all_done_out = true;
    for (size_t i = 0; i < simulation->flow_count; i++) {
        struct flow *flow = &simulation->flows[i];
        grant(simulation, flow->receiver.host);
        if (flow->sender.due_ns <= now_ns)
            pump(&flow->sender);
        next_ns = min_u64(next_ns, flow->sender.due_ns);
        next_ns = min_u64(next_ns, spray_host_deadline(simulation->hosts[flow->receiver.host]));
        *all_done_out &= flow->arrived == flow->bytes && spray_is_idle(flow->sender.conn);
    }
    return next_ns;
}

static bool run(struct simulation *simulation, uint64_t timeout_ns, bool stops_when_done)
{
    uint64_t end_ns = simulation->network.now_ns + timeout_ns;
    for (;;) {
        bool all_done;
        uint64_t next_ns = serve_deadlines(simulation, &all_done);
        if ((all_done && stops_when_done) || simulation->network.now_ns >= end_ns)
            return all_done;
        struct datagram *datagram =
            network_run_until(&simulation->network, min_u64(next_ns, end_ns));
        if (datagram && simulation->stamps_when_read)
            datagram->arrived_ns = simulation->network.now_ns;
        if (datagram)
            receive(simulation, datagram);
        free(datagram);
    }
}

bool simulation_run(struct simulation *simulation, uint64_t timeout_ns)
{
    return run(simulation, timeout_ns, true);
}

void simulation_idle(struct simulation *simulation, uint64_t ns)
{
    run(simulation, ns, false);
}

struct path_traffic simulation_take_traffic(struct simulation *simulation)
{
    struct path_traffic total = {0};
    for (size_t i = 0; i < simulation->flow_count * SIMULATED_PATHS; i++) {
        struct path_traffic one = {0};
        spray_take_path_metrics(simulation->flows[i / SIMULATED_PATHS].sender.conn,
                                i % SIMULATED_PATHS, &one);
        for (size_t figure = 0; figure < KVF_PATH_METRICS; figure++)
            total.figures[figure] += one.figures[figure];
    }
    return total;
}
