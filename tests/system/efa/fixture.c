#include "fixture.h"

#include <unistd.h>

struct side sides[2];

void open_side(struct side *side, const char *name, const char *switches)
{
    bool is_ours = side == &sides[US];
    setenv("FAKE_EFA", switches, 1);
    *side = (struct side){.process = is_ours ? process_here(name) : process_spawn(name, NULL)};
    side->host = efa_host_open(is_ours ? getpid() : side->process.pid);
}

static void drop_buffer(struct side *side)
{
    if (!side->buffer.process)
        return;
    deregister_with_retries(side->buffer);
    if (side->buffer.memory == PLAIN)
        free_buffer(side->buffer);
}

void give_buffer(struct side *side, enum memory memory, int gpu)
{
    drop_buffer(side);
    side->buffer = allocate_in(&side->process, memory, BYTES, gpu, NULL);
    fill_pattern(side->buffer, 0); /* so that its pages have a NUMA node */
    expect_done(&side->process, register_buffer(side->buffer));
    if (side != &sides[US])
        process_introduce(&side->process, &sides[US].process);
}

void close_side(struct side *side)
{
    if (!side->host)
        return;
    heal_nics(side);
    if (side->process.pid || side->process.agent)
        drop_buffer(side);
    process_end(&side->process);
    memset(side->host, 0, sizeof *side->host); /* ours is the next test's too */
    efa_host_close(side->host);
    *side = (struct side){0};
}

void open_sides(enum memory memory, const char *our_switches, const char *their_switches)
{
    open_side(&sides[THEM], "them", their_switches);
    open_side(&sides[US], "us", our_switches);
    give_buffer(&sides[US], memory, 0);
    give_buffer(&sides[THEM], memory, 0);
}

int close_sides(void **state)
{
    (void)state;
    if (sides[THEM].host)
        heal_nics(&sides[THEM]);
    close_side(&sides[US]);
    close_side(&sides[THEM]);
    return 0;
}

/* The buses of pci_host_p5(). */
struct efa_nic *nic_of_gpu(const struct side *side, int gpu, unsigned index)
{
    return &side->host->nics[79 + 17 * (unsigned)gpu + index];
}

uint64_t rma_bytes(const struct side *side)
{
    uint64_t bytes = 0;
    for (size_t bus = 0; bus < EFA_BUSES; bus++)
        bytes += side->host->nics[bus].rma_bytes;
    return bytes;
}

unsigned count_carriers(const struct side *side, int first_gpu, int gpus)
{
    unsigned count = 0;
    for (int i = 0; i < gpus * NICS_PER_GPU; i++)
        count += nic_of_gpu(side, first_gpu + i / NICS_PER_GPU, i % NICS_PER_GPU)->rma_bytes > 0;
    return count;
}

void forget_counts(const struct side *side)
{
    for (struct efa_nic *nic = side->host->nics; nic < side->host->nics + EFA_BUSES; nic++)
        nic->message_bytes = nic->rma_bytes = nic->fails_at = 0;
}

void fail_nic(struct efa_nic *nic, enum efa_fault fault, uint64_t after_bytes)
{
    nic->fails_at = nic->message_bytes + nic->rma_bytes + after_bytes;
    nic->fault = fault;
}

void heal_nics(const struct side *side)
{
    for (size_t bus = 0; bus < EFA_BUSES; bus++)
        side->host->nics[bus].fault = EFA_HEALTHY;
}

static kvf_status receive_number(kvf_agent *agent, void *argument)
{
    struct kvf_notification *notification = NULL;
    kvf_status status = kvf_notification_receive(agent, TEST_TIMEOUT_MS, &notification);
    if (!status && notification->length == sizeof(uint64_t))
        memcpy(argument, notification->message, notification->length);
    kvf_free(notification);
    return status;
}

void expect_number(struct side *peer, uint64_t wanted)
{
    uint64_t got = 0;
    expect_done(&peer->process, process_call(&peer->process, receive_number, &got, sizeof got));
    assert_int_equal(got, wanted);
}

struct kvf_xfer_info move_to(struct side *peer, kvf_op op, size_t block)
{
    static uint64_t number;
    const uint64_t seed = ++number;
    struct buffer ours = sides[US].buffer;
    fill_pattern(op == KVF_READ ? peer->buffer : ours, seed);
    kvf_xfer *xfer = request(op, ours, peer->buffer, block);
    expect_ok(kvf_xfer_set_notification(xfer, &seed, sizeof seed));
    expect_ok(run_xfer(xfer));
    expect_number(peer, seed);
    assert_true(has_pattern(op == KVF_READ ? ours : peer->buffer, seed));
    struct kvf_xfer_info info = describe_xfer(xfer);
    expect_ok(kvf_xfer_destroy(xfer));
    return info;
}

void use_nics_for(struct side *peer, kvf_op op, unsigned count)
{
    forget_counts(peer);
    for (int moves = 0; count_carriers(peer, 0, GPUS) < count; moves++) {
        assert_true(moves < TEST_TIMEOUT_MS / 10);
        move_to(peer, op, RMA_BLOCK);
    }
}

void use_nics(struct side *peer, unsigned count)
{
    use_nics_for(peer, KVF_READ, count);
    use_nics_for(peer, KVF_WRITE, count);
}

void expect_move(kvf_op op, size_t block, kvf_route route, const char *reason)
{
    struct kvf_xfer_info info = move_to(&sides[THEM], op, block);
    expect_text(info.route_reason, reason);
    assert_string_equal(kvf_route_name(info.route), kvf_route_name(route));
}
