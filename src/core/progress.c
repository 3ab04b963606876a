/* Progress across all of an agent's workers, and the descriptor that announces it. */
#include "core/agent.h"
#include "sys/clock.h"

#include <poll.h>

/* Without threads, another caller may finish what we wait for, and nothing would tell us. */
#define MAX_THREADLESS_SLEEP_NS (5 * MILLISECOND)
#define THREADED_SLEEP_NS (200 * MICROSECOND)

static kvf_status watch(kvf_agent *agent, int fd)
{
    struct epoll_event event = {.events = EPOLLIN};
    if (epoll_ctl(agent->epoll_fd, EPOLL_CTL_ADD, fd, &event))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot extend the agent's descriptor");
    return KVF_OK;
}

kvf_status agent_watch_backend(kvf_agent *agent, const struct backend *backend)
{
    if (agent->threaded || agent->epoll_fd < 0)
        return KVF_OK;
    kvf_status status = backend->storage ? watch(agent, storage_fd(backend->storage)) : KVF_OK;
    for (unsigned i = 0; !status && i < backend->worker_count; i++) {
        status = watch(agent, backend->workers[i].wake_fd);
        if (!status)
            status = watch(agent, backend->workers[i].poller.fd);
    }
    return status;
}

static kvf_status open_descriptor(kvf_agent *agent)
{
    struct inbox *inbox = &agent->shared.inbox;
    agent->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (agent->epoll_fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create the agent's descriptor");
    kvf_status status = event_open(&inbox->event_fd);
    if (!status)
        status = watch(agent, inbox->event_fd);
    for (unsigned i = 0; !status && i < agent->backend_count; i++)
        status = agent_watch_backend(agent, agent->backends[i]);
    if (status) {
        close_fd(&inbox->event_fd);
        close_fd(&agent->epoll_fd);
        return status;
    }
    atomic_store(&inbox->event_wanted, true);
    inbox_raise_event(inbox); /* for whatever happened before anyone listened */
    return KVF_OK;
}

kvf_status kvf_agent_fd(kvf_agent *agent, int *fd_out)
{
    kvf_status status = fd_out ? agent_lock_setup(agent) : FAIL_NULL(fd_out);
    if (status)
        return status;
    if (agent->epoll_fd < 0)
        status = open_descriptor(agent);
    if (!status)
        *fd_out = agent->epoll_fd;
    pthread_mutex_unlock(&agent->setup_lock);
    return status;
}

static struct worker *next_threadless_worker(const kvf_agent *agent, struct worker_walk *walk)
{
    return agent->threaded ? NULL : agent_next_worker(agent, walk);
}

static bool help_storage(kvf_agent *agent)
{
    bool worked = false;
    for (unsigned i = 0; !agent->threaded && i < agent->backend_count; i++)
        worked |= agent->backends[i]->storage && storage_help(agent->backends[i]->storage);
    return worked;
}

void kvf_agent_progress(kvf_agent *agent)
{
    if (!agent || agent_is_inherited(agent))
        return;
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = next_threadless_worker(agent, &walk));)
        worker_step_and_arm(worker);
    help_storage(agent);
    inbox_clear_event(&agent->shared.inbox);
}

bool agent_help(kvf_agent *agent)
{
    bool worked = help_storage(agent);
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = agent_next_worker(agent, &walk));) {
        /* Helping a sleeping thread would only wake it. */
        if (!agent->threaded || !atomic_load(&worker->asleep))
            worked |= worker_help(worker);
    }
    return worked;
}

void agent_hand_back(kvf_agent *agent)
{
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = agent_next_worker(agent, &walk));)
        worker_hand_back(worker);
}

void agent_idle(kvf_agent *agent, uint64_t deadline_ns)
{
    if (agent->threaded)
        agent_hand_back(agent);
    else if (agent_help(agent))
        return;

    struct pollfd fds[2 * MAX_WORKERS];
    nfds_t count = 0;
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = next_threadless_worker(agent, &walk));) {
        worker_step_and_arm(worker);
        if (count < COUNT_OF(fds)) {
            fds[count++] = (struct pollfd){.fd = worker->wake_fd, .events = POLLIN};
            fds[count++] = (struct pollfd){.fd = worker->poller.fd, .events = POLLIN};
        }
    }
    uint64_t now = clock_ns();
    struct timespec timeout =
        to_timespec(min_u64(deadline_ns > now ? deadline_ns - now : 0,
                            agent->threaded ? THREADED_SLEEP_NS : MAX_THREADLESS_SLEEP_NS));
    ppoll(fds, count, &timeout, NULL);
}

bool agent_visit_workers(kvf_agent *agent, worker_visitor *visit, struct conn_query query)
{
    bool any = false;
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = agent_next_worker(agent, &walk));) {
        worker_lock(worker);
        any |= visit(worker, query);
        worker_unlock(worker);
    }
    return any;
}

bool agent_await_workers(kvf_agent *agent, worker_visitor *is_pending, struct conn_query query,
                         uint64_t deadline_ns)
{
    for (bool is_late = false; agent_visit_workers(agent, is_pending, query);) {
        if (is_late)
            return false;
        is_late = clock_ns() >= deadline_ns;
        agent_idle(agent, deadline_ns);
    }
    return true;
}
