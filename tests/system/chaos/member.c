/* A member's life: opening its agent, doing as the director says, and closing. */
#include "member.h"

#include <poll.h>
#include <signal.h>
#include <unistd.h>

#define DEAFENING_MS 10 /* sockets that were opened since still hear */

struct member me;
static bool is_abandoning;
static uint64_t stream_lost_ms = NEVER;

/* The sanitizer asks at exit. It would take what an open UCX worker holds for leaks. */
int __lsan_is_turned_off(void); /* NOLINT: its name is given */
int __lsan_is_turned_off(void)  /* NOLINT */
{
    return is_abandoning;
}

void report_fault(const struct neighbour *other, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAULT at member%u, with %s: %s\n", me.index, other ? other->name : "any",
            text);
    atomic_fetch_add(&my_seat()->trouble.begun, 1); /* so that no other reports our end */
    _exit(1);
}

void member_beat(void)
{
    uint64_t now = clock_ns();
    if (now - atomic_load(&my_seat()->heartbeat_ns) > board->stall_ms / 3 * MILLISECOND)
        atomic_fetch_add(&my_seat()->hiccups, 1);
    atomic_store(&my_seat()->heartbeat_ns, now);
}

void member_publish(void)
{
    struct seat *seat = my_seat();
    struct record *record = &seat->record;
    void *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(me.agent, NULL, &blob, &length));
    require(length <= sizeof record->blob);

    atomic_fetch_or(&seat->record_version, 1);
    record->incarnation = me.incarnation;
    record->transient_serial = atomic_load(&seat->transient_serial);
    record->static_region = me.static_region.address;
    record->transient = me.transient_phase == TRANSIENT_OPEN ? me.transient.address : 0;
    EACH_NEIGHBOUR (other)
        record->slots[other->index] = area_address(other->own_slots[0].area);
    record->blob_length = length;
    memcpy(record->blob, blob, length);
    atomic_fetch_add(&seat->record_version, 1);
    atomic_store(&seat->record_incarnation, me.incarnation);
    kvf_free(blob);
}

static struct pool open_registered(size_t length)
{
    struct pool pool = pool_open(me.setup.memory[HERE], -1);
    struct kvf_desc region = pool_block(&pool, 0, length);
    expect_ok(kvf_memory_register(me.agent, me.type, &region, 1, NULL));
    return pool;
}

static void open_agent(unsigned index)
{
    memset(&me, 0, sizeof me);
    me.index = index;
    atomic_store(&my_seat()->lost_stream.ended, atomic_load(&my_seat()->lost_stream.begun));
    stream_lost_ms = NEVER;
    me.incarnation = atomic_load(&my_seat()->incarnation);
    me.random = mix_u64(board->seed) + ((uint64_t)me.incarnation << 32) + index;
    me.setup = *setup_named(board->setup);
    require(setup_choose_memory(&me.setup, board->memory));
    me.type = setup_type(&me.setup, HERE);
    char name[16];
    snprintf(name, sizeof name, "member%u", index);
    me.agent = setup_agent(&me.setup, name, board->stall_ms);

    me.static_region = open_registered(AREA_BYTES);
    area_write((struct area){&me.static_region, 0}, static_pattern(index, me.incarnation),
               AREA_BYTES);
    EACH_NEIGHBOUR (other) {
        other->index = (index + 1 + (unsigned)(other - me.neighbours)) % MEMBERS;
        snprintf(other->name, sizeof other->name, "member%u", other->index);
        other->pool = open_registered(POOL_BYTES);
        target_open(other);
        initiator_open(other);
    }
    member_beat();
    member_publish();
}

/* With requests in flight, both ways. */
static void close_agent(void)
{
    kvf_agent_destroy(me.agent);
    EACH_NEIGHBOUR (other) {
        initiator_close(other);
        area_poison((struct area){&other->pool, 0}, POOL_BYTES, POISON_AT_TARGET);
    }
    sleep_ms(5);
    EACH_NEIGHBOUR (other) {
        if (!area_is_poisoned((struct area){&other->pool, 0}, POOL_BYTES, POISON_AT_TARGET))
            report_fault(other, "a late write landed after the agent was closed");
        pool_close(&other->pool);
    }
    pool_close(&me.static_region);
    if (me.transient_phase != TRANSIENT_ABSENT)
        pool_close(&me.transient);
}

static void lose_stream(void)
{
    if (stream_lost_ms != NEVER)
        return;
    atomic_fetch_add(&my_seat()->lost_stream.begun, 1);
    if (sockets_lose_stream())
        stream_lost_ms = awake_ms();
    else
        atomic_fetch_add(&my_seat()->lost_stream.ended, 1);
}

static void watch_lost_stream(void)
{
    if (stream_lost_ms == NEVER)
        return;
    if (!sockets_stream_is_still_lost()) {
        stream_lost_ms = NEVER;
        atomic_fetch_add(&my_seat()->lost_stream.ended, 1);
    } else if (awake_ms() > stream_lost_ms + board->timeout_ms) {
        report_fault(NULL, "a hang: a connection with a dead stream was never replaced");
    }
}

/* The child stays for long enough to outlive us at times, as a data loader's worker does. */
static void fork_child(void)
{
    signal(SIGCHLD, SIG_IGN);
    pid_t child = fork();
    require(child >= 0);
    if (child)
        return;
    if (sockets_any_connected())
        atomic_store(&my_seat()->child_has_socket, true);
    close_range(STDIN_FILENO, STDERR_FILENO, 0); /* the test's runner waits for these */
    sleep_ms(2L * board->stall_ms);
    _exit(0);
}

static void step(void)
{
    static uint64_t messages_due_ms;
    struct pollfd events = {.events = POLLIN};
    expect_ok(kvf_agent_fd(me.agent, &events.fd));
    poll(&events, 1, 1 + (int)board->pause_ms / 16);
    kvf_agent_progress(me.agent);
    member_beat();
    messages_receive();
    EACH_NEIGHBOUR (other) {
        target_step(other);
        initiator_step(other);
    }
    transient_step();
    watch_lost_stream();
    if (awake_ms() >= messages_due_ms) {
        messages_send(&me.neighbours[draw(MEMBERS - 1)]);
        messages_due_ms = after_pauses(2);
    }
}

int member_run(unsigned index)
{
    open_agent(index);
    for (uint64_t deafen_ms = NEVER;;) {
        step();
        enum order order = atomic_exchange(&my_seat()->order, ORDER_NONE);
        if (order == ORDER_CLOSE || order == ORDER_REOPEN)
            close_agent();
        is_abandoning = order == ORDER_ABANDON;
        if (order == ORDER_CLOSE || is_abandoning)
            return 0;
        if (order == ORDER_REOPEN) {
            atomic_fetch_add(&my_seat()->incarnation, 1);
            open_agent(index);
        } else if (order == ORDER_RESET) {
            /* A local socket's end stands for its process's, once memory is mapped. */
            sockets_reset(!me.setup.cuda_ipc && !setup_has_allocation(&me.setup));
        } else if (order == ORDER_LOSE_STREAM) {
            lose_stream();
        } else if (order == ORDER_FORK) {
            fork_child();
        } else if (order == ORDER_HEAL) {
            sockets_set_deaf(false);
            deafen_ms = NEVER;
        } else if (order == ORDER_DEAFEN || awake_ms() >= deafen_ms) {
            sockets_set_deaf(true);
            deafen_ms = awake_ms() + DEAFENING_MS;
        }
    }
}
