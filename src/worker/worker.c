#include "worker/worker.h"

#include "base/backoff.h"
#include "base/error.h"
#include "sys/thread.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/timerfd.h>

#define SPIN_NS (100 * MICROSECOND)     /* after work, before the thread sleeps */
#define IDLE_POLL_NS (40 * MICROSECOND) /* between looks at ports that have no connections */
#define GPU_SPIN_NS (2 * MILLISECOND)   /* most copies end sooner, and a sleep would delay them */
#define GPU_POLL_NS (100 * MICROSECOND)
#define GPU_WARNING_NS (5 * SECOND)
/* The longest gap between polls that counts as spinning. */
#define TIGHT_LOOP_NS (30 * MICROSECOND)
#define FIRST_STANDBY_NS (40 * MICROSECOND)
#define MAX_STANDBY_NS (2 * MILLISECOND)
#define MAX_UNPOLLED_NS (500 * MICROSECOND)
/* Between looks at a port that cannot wake the worker. */
#define MIN_POLL_NS (20 * MICROSECOND)
#define MAX_POLL_NS MILLISECOND
#define MAX_UNCONNECTED_POLL_NS (10 * MILLISECOND)

static _Thread_local uint64_t last_poll_ns;

bool worker_take_submissions(struct worker *worker)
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

static bool retake_blocked(struct worker *worker)
{
    bool any_started = false;
    size_t blocked = 0;
    size_t limit = scan_limit(&worker->blocked_scan, worker->now_ns);
    LIST_FOR_EACH (node, &worker->blocked) {
        struct submission *submission = CONTAINER_OF(node, struct submission, node);
        const struct list *before = node->previous;
        submission->take(submission);
        any_started |= before->next != node;
        blocked += before->next == node;
        if (blocked == limit)
            break;
    }
    scan_passed_over(&worker->blocked_scan, worker->now_ns, blocked);
    worker->must_poll = !list_is_empty(&worker->blocked);
    return any_started;
}

static bool run_tasks(struct worker *worker)
{
    bool worked = false;
    LIST_FOR_EACH (node, &worker->tasks) {
        struct task *task = CONTAINER_OF(node, struct task, node);
        worked |= task->progress(task);
    }
    return worked;
}

void worker_set_tick(struct worker *worker, struct timer *timer)
{
    if (!timer_is_set(timer))
        timer_set(&worker->timers, timer, (worker->now_ns / TICK_NS + 1) * TICK_NS);
}

/* One round, in which each connection receives and sends about one frame. Returns whether anything
 * happened. */
static bool step(struct worker *worker, uint64_t now_ns)
{
    worker->now_ns = now_ns;
    bool worked = worker_take_submissions(worker);
    worked |= retake_blocked(worker);

    /* System calls that find nothing would slow the transports that need none. */
    bool poll_all = worker->now_ns - worker->polled_ns >= IDLE_POLL_NS;
    bool poll_descriptors = poll_all;
    for (kvf_port *port = worker->ports; port < worker->ports + PORTS; port++) {
        if (!port->state || !(port->conn_count || poll_all))
            continue;
        if (port->transport.port_progress)
            worked |= port->transport.port_progress(port->state);
        poll_descriptors |= !port->transport.polls_itself;
    }
    if (poll_descriptors)
        worked |= poller_dispatch(&worker->poller);
    /* Timers run after a full poll, so that none times out on an answer that has arrived. */
    if (poll_all) {
        worker->polled_ns = worker->now_ns;
        timer_queue_run(&worker->timers, worker->now_ns);
    }
    worked |= run_tasks(worker);
    if (worked)
        worker->worked_ns = now_ns;
    return worked;
}

void kvf_port_limit_sleep(kvf_port *port)
{
    struct worker *worker = port->worker;
    uint64_t share_ns = max_u64((worker->now_ns - worker->worked_ns) / 16, MIN_POLL_NS);
    uint64_t most_ns = port->conn_count ? MAX_POLL_NS : MAX_UNCONNECTED_POLL_NS;
    worker->sleep_ns = min_u64(worker->sleep_ns, min_u64(share_ns, most_ns));
}

static bool timerfd_expired(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    event_clear(watch->fd);
    CONTAINER_OF(watch, struct worker, timerfd)->timerfd_ns = NEVER;
    return false;
}

/* Returns false when there is work, and the worker must not sleep. */
static bool arm(struct worker *worker)
{
    worker->polled_ns = 0;
    worker->sleep_ns = worker->must_poll ? GPU_POLL_NS : NEVER;
    /* Pairs with worker_submit(): we see its submission, or it sees that we sleep. */
    atomic_store(&worker->asleep, true);
    bool idle = !atomic_load(&worker->submissions) && !atomic_load(&worker->stopping);
    for (kvf_port *port = worker->ports; idle && port < worker->ports + PORTS; port++)
        idle = !port->state || !port->transport.port_arm || port->transport.port_arm(port->state);
    if (!idle) {
        atomic_store(&worker->asleep, false);
        return false;
    }
    uint64_t due_ns =
        min_u64(timer_queue_next_ns(&worker->timers),
                worker->sleep_ns == NEVER ? NEVER : worker->now_ns + worker->sleep_ns);
    if (due_ns >= worker->timerfd_ns)
        return true;
    struct itimerspec once = {.it_value =
                                  to_timespec(due_ns - min_u64(worker->now_ns, due_ns - 1))};
    if (timerfd_settime(worker->timerfd.fd, 0, &once, NULL) == 0)
        worker->timerfd_ns = due_ns;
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
                           {.fd = worker->poller.fd, .events = POLLIN}};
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
    for (unsigned attempts = 0;; attempts++) {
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
            futex_wait(&worker->standby, 1,
                       clock_ns() + backoff_ns(FIRST_STANDBY_NS, MAX_STANDBY_NS, attempts));
        atomic_store(&worker->standby, 0);
    }
}

static void *run(void *argument)
{
    struct worker *worker = argument;
    uint64_t worked_ns = 0;
    placement_begin(&worker->config.placement);
    while (!atomic_load(&worker->stopping)) {
        await_turn(worker);
        bool worked = step(worker, clock_ns());
        if (worked) {
            worked_ns = 0;
            placement_follow(&worker->config.placement, worker->last_block, worker->now_ns);
        } else if (!worked_ns) {
            worked_ns = worker->now_ns;
        }
        uint64_t spin_ns = worker->must_poll ? GPU_SPIN_NS : SPIN_NS;
        bool sleepy = !worked && (worker->holds_up_peer || worker->now_ns - worked_ns >= spin_ns) &&
                      arm(worker);
        worker->holds_up_peer &= !sleepy;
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
    worker->now_ns = clock_ns(); /* the thread may have slept since its last round */
    worker_take_submissions(worker);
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

static void record_help(struct worker *worker)
{
    last_poll_ns = clock_ns();
    if (worker->wants_help)
        atomic_store_explicit(&worker->helped_ns, last_poll_ns, memory_order_relaxed);
}

/* A caller whose requests end in their posts never polls, and yet keeps the thread back. So now and
 * then a post takes a round, and the next ones too for as long as they find work. */
static void catch_up(struct worker *worker)
{
    if ((worker->is_behind || worker->now_ns >= worker->polled_ns + MAX_UNPOLLED_NS) &&
        !atomic_load(&worker->asleep) && !atomic_load(&worker->closed))
        worker->is_behind = step(worker, clock_ns());
}

void worker_submit(struct worker *worker, struct submission *submission, void (*run_now)(void *),
                   void *argument)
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
    if (run_now && try_lock(worker)) {
        run_now(argument);
        catch_up(worker);
        pthread_mutex_unlock(&worker->lock);
    }
    /* The thread may wake on our core. This keeps it back until we have had time to poll. */
    if (atomic_load(&worker->asleep))
        record_help(worker);
    wake(worker);
    record_help(worker);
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
        record_help(worker);
        worked = !atomic_load(&worker->closed) && step(worker, last_poll_ns);
        /* A sleeping thread counts on ports that are no longer armed. */
        worker_unlock(worker);
    }
    record_help(worker);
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
    if (!atomic_load(&worker->closed) && (step(worker, worker->now_ns) || !arm(worker)))
        event_raise(worker->wake_fd);
    pthread_mutex_unlock(&worker->lock);
}

static void tick_port(struct timer *timer)
{
    kvf_port *port = CONTAINER_OF(timer, kvf_port, tick);
    if (port->state && port->transport.port_tick)
        port->transport.port_tick(port->state, port->worker->now_ns);
}

kvf_status worker_open_port(struct worker *worker, unsigned index,
                            const struct kvf_carrier_ops *transport, void *backend)
{
    kvf_port *port = &worker->ports[index];
    port->worker = worker;
    port->transport = *transport;
    port->tick.expire = tick_port;
    return transport->port_open(backend, port, &port->state, &port->address);
}

kvf_status worker_open(struct worker *worker, const struct worker_config *config)
{
    *worker = (struct worker){.wants_help = config->wants_help,
                              .wake_fd = -1,
                              .timerfd = {.handle = timerfd_expired, .fd = -1},
                              .timerfd_ns = NEVER,
                              .config = *config};
    pthread_mutex_init(&worker->lock, NULL);
    list_init(&worker->tasks);
    list_init(&worker->blocked);
    list_init(&worker->conns);

    kvf_status status = poller_open(&worker->poller);
    if (!status)
        status = event_open(&worker->wake_fd);
    if (status)
        return status;
    event_raise(worker->wake_fd); /* nothing is armed yet */
    worker->timerfd.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (worker->timerfd.fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create a timer");
    return poller_watch(&worker->poller, &worker->timerfd, EPOLLIN);
}

kvf_status worker_start_thread(struct worker *worker)
{
    kvf_status status = thread_start("kvferry", run, worker, &worker->thread);
    worker->has_thread = !status;
    return status;
}

void worker_close(struct worker *worker, void (*end_tasks)(struct worker *))
{
    atomic_store(&worker->stopping, true);
    if (worker->has_thread) {
        worker_hand_back(worker);
        event_raise(worker->wake_fd);
        pthread_join(worker->thread, NULL);
    }

    atomic_store(&worker->closed, true);
    worker_lock(worker);
    end_tasks(worker);
    /* A GPU cannot be stopped, and still uses the application's memory. */
    uint64_t warning_ns = clock_ns() + GPU_WARNING_NS;
    for (bool busy = true; busy; busy = worker->must_poll) {
        if (clock_ns() >= warning_ns) {
            kvf_log(KVF_LOG_WARN,
                    "agent '%s' cannot close until a GPU has finished copying registered memory",
                    worker->config.agent_name);
            warning_ns = NEVER;
        }
        retake_blocked(worker);
        run_tasks(worker);
        if (worker->must_poll)
            nanosleep(&(struct timespec){.tv_nsec = GPU_POLL_NS}, NULL);
    }
    for (kvf_port *port = worker->ports; port < worker->ports + PORTS; port++) {
        if (port->state)
            port->transport.port_close(port->state);
        port->state = NULL;
    }
    run_tasks(worker); /* connections that waited for their NIC */
    pthread_mutex_unlock(&worker->lock);
}

void worker_destroy(struct worker *worker)
{
    free(worker->closed_sessions);
    close_fd(&worker->timerfd.fd);
    close_fd(&worker->wake_fd);
    close_fd(&worker->poller.fd);
    pthread_mutex_destroy(&worker->lock);
}
