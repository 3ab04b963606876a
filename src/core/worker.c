#include "core/worker.h"

#include "backends/builtin.h"
#include "sys/clock.h"
#include "sys/thread.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/timerfd.h>

#define SPIN_NS (100 * MICROSECOND)     /* after work, before the thread sleeps */
#define IDLE_POLL_NS (40 * MICROSECOND) /* between looks at ports that have no links */
#define TICK_NS (50 * MILLISECOND)
#define GPU_SPIN_NS (2 * MILLISECOND) /* most copies end sooner, and a sleep would delay them */
#define GPU_POLL_NS (100 * MICROSECOND)
#define GPU_PATIENCE_NS (5 * SECOND)
/* The longest gap between polls that counts as spinning. */
#define TIGHT_LOOP_NS (30 * MICROSECOND)
#define FIRST_STANDBY_NS (40 * MICROSECOND)
#define LONGEST_STANDBY_NS (2 * MILLISECOND)

static _Thread_local uint64_t last_poll_ns;

static bool take_submissions(struct worker *worker)
{
    if (!atomic_load(&worker->submissions))
        return false;
    struct submission *oldest = NULL;
    for (struct submission *newest = atomic_exchange(&worker->submissions, NULL); newest;) {
        struct submission *earlier = newest->next;
        newest->next = oldest;
        oldest = newest;
        newest = earlier;
    }
    while (oldest) {
        struct submission *later = oldest->next;
        oldest->take(oldest);
        oldest = later;
    }
    return true;
}

static bool retake_gated(struct worker *worker)
{
    bool any_passed = false;
    LIST_FOR_EACH (node, &worker->gated) {
        struct submission *submission = CONTAINER_OF(node, struct submission, node);
        const struct list *before = node->previous;
        submission->take(submission);
        any_passed |= before->next != node;
    }
    worker->relay.must_poll = !list_is_empty(&worker->gated);
    return any_passed;
}

void worker_set_alarm(struct worker *worker, struct alarm *alarm)
{
    list_append(&worker->alarms, &alarm->node);
    worker->relay.tick_wanted = true;
}

static void ring_alarms(struct worker *worker)
{
    LIST_FOR_EACH (node, &worker->alarms) {
        struct alarm *alarm = CONTAINER_OF(node, struct alarm, node);
        if (worker->relay.now_ns >= alarm->due_ns) {
            list_remove(node);
            alarm->ring(alarm);
        }
    }
    worker->relay.tick_wanted |= !list_is_empty(&worker->alarms);
}

static void tick(struct worker *worker)
{
    worker->relay.tick_wanted = false;
    for (kvf_port *port = worker->ports; port < worker->ports + PORTS; port++) {
        bool wanted = port->tick_wanted;
        port->tick_wanted = false;
        if (wanted && port->state && port->carrier.port_tick)
            port->carrier.port_tick(port->state, worker->relay.now_ns);
    }
    ring_alarms(worker);
    relay_tick(&worker->relay);
}

/* Each link receives and sends about one frame. Returns whether anything happened. */
static bool step(struct worker *worker)
{
    struct relay *relay = &worker->relay;
    relay->now_ns = clock_ns();
    bool worked = take_submissions(worker);
    worked |= retake_gated(worker);

    /* System calls that find nothing would slow the carriers that need none. */
    bool poll_all = relay->now_ns - worker->polled_ns >= IDLE_POLL_NS;
    bool poll_descriptors = poll_all;
    for (kvf_port *port = worker->ports; port < worker->ports + PORTS; port++) {
        if (!port->state || !(port->link_count || poll_all))
            continue;
        if (port->carrier.port_progress)
            worked |= port->carrier.port_progress(port->state);
        else
            poll_descriptors = true;
    }
    if (poll_descriptors)
        worked |= poller_dispatch(&relay->poller);
    if (poll_all)
        worker->polled_ns = relay->now_ns;
    if (poll_all && relay->tick_wanted && relay->now_ns - relay->last_tick_ns >= TICK_NS)
        tick(worker);
    return relay_progress(relay) || worked;
}

static bool timer_expired(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    event_clear(watch->fd);
    CONTAINER_OF(watch, struct worker, timer)->timer_ns = 0;
    return false;
}

/* Returns false when there is work, and the worker must not sleep. */
static bool arm(struct worker *worker)
{
    worker->polled_ns = 0;
    /* Pairs with worker_submit(): we see its submission, or it sees that we sleep. */
    atomic_store(&worker->asleep, true);
    bool idle = !atomic_load(&worker->submissions) && !atomic_load(&worker->stopping);
    for (kvf_port *port = worker->ports; idle && port < worker->ports + PORTS; port++)
        idle = !port->state || !port->carrier.port_arm || port->carrier.port_arm(port->state);
    if (!idle) {
        atomic_store(&worker->asleep, false);
        return false;
    }
    uint64_t wanted_ns = worker->relay.must_poll ? GPU_POLL_NS : TICK_NS;
    if ((worker->relay.tick_wanted || worker->relay.must_poll) &&
        (!worker->timer_ns || wanted_ns < worker->timer_ns)) {
        struct itimerspec once = {.it_value = to_timespec(wanted_ns)};
        worker->timer_ns = timerfd_settime(worker->timer.fd, 0, &once, NULL) == 0 ? wanted_ns : 0;
    }
    return true;
}

static void wake(struct worker *worker)
{
    if (atomic_load(&worker->asleep) && atomic_exchange(&worker->asleep, false))
        event_raise(worker->wake_fd);
}

/* wake_fd is outside the poller, where a helping caller could clear it before we have seen it. */
static void sleep_until_event(struct worker *worker)
{
    struct pollfd fds[] = {{.fd = worker->wake_fd, .events = POLLIN},
                           {.fd = worker->relay.poller.fd, .events = POLLIN}};
    poll(fds, COUNT_OF(fds), -1);
    atomic_store(&worker->asleep, false);
    if (fds[0].revents)
        event_clear(worker->wake_fd);
}

static bool is_being_helped(struct worker *worker)
{
    uint64_t helped = atomic_load_explicit(&worker->helped_ns, memory_order_relaxed);
    return helped && clock_ns() < helped + TIGHT_LOOP_NS;
}

/* Returns with the lock held, once no caller is doing the work. */
static void await_turn(struct worker *worker)
{
    for (uint64_t pause = FIRST_STANDBY_NS;; pause = min_u64(2 * pause, LONGEST_STANDBY_NS)) {
        while (atomic_load(&worker->lock_waiters))
            sched_yield();
        if (!atomic_load_explicit(&worker->helped_ns, memory_order_relaxed)) {
            pthread_mutex_lock(&worker->lock);
            return;
        }
        if (!is_being_helped(worker) && pthread_mutex_trylock(&worker->lock) == 0) {
            atomic_store(&worker->helped_ns, 0);
            return;
        }
        /* Pairs with worker_hand_back(). */
        atomic_store(&worker->standby, 1);
        if (atomic_load(&worker->helped_ns))
            futex_wait(&worker->standby, 1, clock_ns() + pause);
        atomic_store(&worker->standby, 0);
    }
}

static void *run(void *argument)
{
    struct worker *worker = argument;
    uint64_t worked_ns = 0;
    placement_begin(&worker->placement);
    while (!atomic_load(&worker->stopping)) {
        await_turn(worker);
        bool worked = step(worker);
        if (worked) {
            worked_ns = 0;
            placement_follow(&worker->placement, worker->relay.spans->data, worker->relay.now_ns);
        } else if (!worked_ns) {
            worked_ns = worker->relay.now_ns;
        }
        uint64_t spin_ns = worker->relay.must_poll ? GPU_SPIN_NS : SPIN_NS;
        bool sleepy = !worked && worker->relay.now_ns - worked_ns >= spin_ns && arm(worker);
        pthread_mutex_unlock(&worker->lock);
        if (sleepy)
            sleep_until_event(worker);
        else if (!worked)
            cpu_relax();
    }
    return NULL;
}

void worker_lock(struct worker *worker)
{
    atomic_fetch_add(&worker->lock_waiters, 1);
    pthread_mutex_lock(&worker->lock);
    atomic_fetch_sub(&worker->lock_waiters, 1);
    take_submissions(worker);
}

void worker_unlock(struct worker *worker)
{
    pthread_mutex_unlock(&worker->lock);
    wake(worker);
}

static bool try_lock(struct worker *worker)
{
    return !atomic_load(&worker->lock_waiters) && pthread_mutex_trylock(&worker->lock) == 0;
}

static void note_help(struct worker *worker)
{
    last_poll_ns = clock_ns();
    if (worker->wants_help)
        atomic_store_explicit(&worker->helped_ns, last_poll_ns, memory_order_relaxed);
}

void worker_submit(struct worker *worker, struct submission *submission, kvf_link *const *start_now)
{
    submission->next = atomic_load(&worker->submissions);
    while (!atomic_compare_exchange_weak(&worker->submissions, &submission->next, submission)) {
    }
    /* Pairs with worker_close(): it takes our submission, or we see that it is too late. */
    if (atomic_load(&worker->closed)) {
        worker_lock(worker);
        worker_unlock(worker);
        return;
    }
    if (start_now && try_lock(worker)) {
        if (*start_now && link_is_ready(*start_now)) {
            take_submissions(worker);
            if (*start_now)
                link_progress(*start_now);
        }
        pthread_mutex_unlock(&worker->lock);
    }
    /* The thread may wake on our core. This keeps it back until we have had time to poll. */
    note_help(worker);
    wake(worker);
    note_help(worker);
}

bool caller_is_spinning(void)
{
    uint64_t before = last_poll_ns;
    last_poll_ns = clock_ns();
    return last_poll_ns - before < TIGHT_LOOP_NS;
}

bool worker_help(struct worker *worker)
{
    if (!worker->wants_help)
        return false;
    bool worked = false;
    if (try_lock(worker)) {
        note_help(worker);
        worked = !atomic_load(&worker->closed) && step(worker);
        /* A sleeping thread counts on ports that are no longer armed. */
        worker_unlock(worker);
    }
    note_help(worker);
    return worked;
}

void worker_hand_back(struct worker *worker)
{
    atomic_store(&worker->helped_ns, 0);
    if (atomic_exchange(&worker->standby, 0))
        futex_wake(&worker->standby);
}

void worker_step_and_arm(struct worker *worker)
{
    worker_lock(worker);
    event_clear(worker->wake_fd);
    if (!atomic_load(&worker->closed) && (step(worker) || !arm(worker)))
        event_raise(worker->wake_fd);
    pthread_mutex_unlock(&worker->lock);
}

static kvf_status open_port(struct worker *worker, unsigned index,
                            const struct kvf_carrier_ops *carrier, void *backend)
{
    kvf_port *port = &worker->ports[index];
    port->relay = &worker->relay;
    port->carrier = *carrier;
    port->route = index == PORT_SAME_HOST ? KVF_ROUTE_SHARED_MEMORY : KVF_ROUTE_RELAY;
    port->descriptors = index == PORT_SAME_HOST ? &same_host_descriptors : NULL;
    return carrier->port_open(backend, port, &port->state, &port->address);
}

static kvf_status open_descriptors(struct worker *worker)
{
    kvf_status status = poller_open(&worker->relay.poller);
    if (!status)
        status = event_open(&worker->wake_fd);
    if (status)
        return status;
    event_raise(worker->wake_fd); /* nothing is armed yet */
    worker->timer.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (worker->timer.fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create a timer");
    return poller_watch(&worker->relay.poller, &worker->timer, EPOLLIN);
}

kvf_status worker_open(struct worker *worker, const struct worker_config *config)
{
    memset(worker, 0, sizeof *worker);
    pthread_mutex_init(&worker->lock, NULL);
    worker->wake_fd = -1;
    worker->timer = (struct kvf_watch){.handle = timer_expired, .fd = -1};
    worker->wants_help = !config->threaded || config->cpus <= SCARCE_CPUS;
    worker->placement = placement_for(config->numa, config->devices_node);
    worker->relay.agent = config->agent;
    worker->relay.backend_name = config->type->ops.name;
    worker->relay.backend_index = config->backend_index;
    worker->relay.cuda_ipc_veto = config->cuda_ipc_veto;
    list_init(&worker->gated);
    list_init(&worker->alarms);
    list_init(&worker->relay.links);
    list_init(&worker->relay.active_links);

    kvf_status status = open_descriptors(worker);
    if (!status)
        status = open_port(worker, PORT_NETWORK, &config->type->carrier, config->backend);
    worker->ports[PORT_OWN_TCP].remark = config->own_tcp->remark;
    if (!status && config->own_tcp->state)
        status = open_port(worker, PORT_OWN_TCP, tcp_backend.carrier, config->own_tcp->state);
    if (status)
        return status;
    if (config->same_host && open_port(worker, PORT_SAME_HOST, &same_host_carrier, NULL))
        kvf_log(KVF_LOG_WARN,
                "peers on this host will take the slower network route: %s. "
                "Set KVFERRY_SAME_HOST=0 to accept this",
                kvf_last_error());
    if (config->threaded)
        status = thread_start("kvferry", run, worker, &worker->thread);
    worker->has_thread = config->threaded && !status;
    return status;
}

void worker_close(struct worker *worker)
{
    atomic_store(&worker->stopping, true);
    if (worker->has_thread) {
        worker_hand_back(worker);
        event_raise(worker->wake_fd);
        pthread_join(worker->thread, NULL);
    }

    atomic_store(&worker->closed, true);
    worker_lock(worker);
    relay_break_all(&worker->relay);
    /* A GPU cannot be stopped, and still uses the application's memory. */
    uint64_t complaint_ns = clock_ns() + GPU_PATIENCE_NS;
    for (bool busy = true; busy; busy = worker->relay.must_poll) {
        if (clock_ns() >= complaint_ns) {
            kvf_log(KVF_LOG_WARN,
                    "agent '%s' cannot close until a GPU has finished copying registered memory",
                    worker->relay.agent->name);
            complaint_ns = NEVER;
        }
        retake_gated(worker);
        relay_progress(&worker->relay);
        if (worker->relay.must_poll)
            nanosleep(&(struct timespec){.tv_nsec = GPU_POLL_NS}, NULL);
    }
    for (kvf_port *port = worker->ports; port < worker->ports + PORTS; port++) {
        if (port->state)
            port->carrier.port_close(port->state);
        port->state = NULL;
    }
    relay_progress(&worker->relay); /* links that waited for their hardware */
    pthread_mutex_unlock(&worker->lock);
}

void worker_destroy(struct worker *worker)
{
    free(worker->address.data);
    close_fd(&worker->timer.fd);
    close_fd(&worker->wake_fd);
    close_fd(&worker->relay.poller.fd);
    pthread_mutex_destroy(&worker->lock);
}
