#include "process.h"

#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct order {
    uintptr_t function; /* from process_serve(), since the program is loaded at another address */
    kvf_status status;
    char error[512];
    _Alignas(16) char argument[8 * KIB];
};

static kvf_agent *make_process_agent(const char *name)
{
    const char *backend = getenv(PROCESS_BACKEND);
    return make_agent(name, NULL, backend ? backend : "TCP", NULL);
}

struct process process_here(const char *name)
{
    return (struct process){.name = name, .agent = make_process_agent(name)};
}

struct process process_spawn(const char *name, const char *setting)
{
    char program[PATH_MAX] = "";
    int sockets[2];
    require(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    char *arguments[] = {
        "env", setting ? (char *)setting : "--", program, PROCESS_ARGUMENT, (char *)name, NULL};
    struct process process = {.name = name, .socket = sockets[0]};
    require(posix_spawnp(&process.pid, "env", &actions, NULL, arguments, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    return process;
}

int process_serve(const char *name)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    application_load(); /* one test has no driver */
    kvf_agent *agent = make_process_agent(name);
    struct order order;
    while (recv(STDIN_FILENO, &order, sizeof order, 0) == sizeof order) {
        process_function *function =
            (process_function *)((uintptr_t)process_serve + order.function);
        order.status = function(agent, order.argument);
        snprintf(order.error, sizeof order.error, "%s", kvf_last_error());
        require(send(STDIN_FILENO, &order, sizeof order, MSG_NOSIGNAL) == sizeof order);
    }
    kvf_agent_destroy(agent);
    return 0;
}

static int await_change(const struct process *process, int options)
{
    int status = 0;
    require(waitpid(process->pid, &status, options) == process->pid);
    return status;
}

void process_end(struct process *process)
{
    kvf_agent_destroy(process->agent);
    process->agent = NULL;
    if (process->pid) {
        close(process->socket);
        assert_int_equal(await_change(process, 0), 0);
    }
    process->pid = 0;
}

void process_kill(struct process *process)
{
    require(process->pid > 0 && kill(process->pid, SIGKILL) == 0);
    await_change(process, 0);
    close(process->socket);
    process->pid = 0;
}

void process_freeze(const struct process *process)
{
    require(process->pid > 0 && kill(process->pid, SIGSTOP) == 0);
    int status = await_change(process, WUNTRACED);
    require(WIFSTOPPED(status));
}

void process_thaw(const struct process *process)
{
    require(process->pid > 0 && kill(process->pid, SIGCONT) == 0);
}

kvf_status process_call(struct process *process, process_function *function, void *argument,
                        size_t size)
{
    struct order order = {.function = (uintptr_t)function - (uintptr_t)process_serve};
    require(size <= sizeof order.argument);
    memcpy(order.argument, argument, size);
    if (process->pid) {
        require(send(process->socket, &order, sizeof order, MSG_NOSIGNAL) == sizeof order);
        require(recv(process->socket, &order, sizeof order, 0) == sizeof order);
    } else {
        order.status = function(process->agent, order.argument);
        snprintf(order.error, sizeof order.error, "%s", kvf_last_error());
    }
    memcpy(argument, order.argument, size);
    memcpy(process->error, order.error, sizeof process->error);
    return order.status;
}

void check_process(const struct process *process, kvf_status got, kvf_status wanted,
                   const char *naming, const char *file, int line)
{
    if (got != wanted) {
        print_error("%s at '%s' (%s), not %s\n", kvf_status_name(got), process->name,
                    got < 0 ? process->error : "", kvf_status_name(wanted));
        give_up("wrong status", file, line);
    }
    check_text(process->error, naming, file, line);
}

static kvf_status export_metadata(kvf_agent *agent, void *argument)
{
    struct metadata *metadata = argument;
    void *blob = NULL;
    expect_ok(kvf_metadata_export(agent, NULL, &blob, &metadata->length));
    require(metadata->length <= sizeof metadata->bytes);
    memcpy(metadata->bytes, blob, metadata->length);
    kvf_free(blob);
    return KVF_OK;
}

static kvf_status add_peer(kvf_agent *agent, void *argument)
{
    const struct metadata *metadata = argument;
    return kvf_peer_add(agent, metadata->bytes, metadata->length, NULL);
}

void process_export(struct process *process, struct metadata *metadata)
{
    *metadata = (struct metadata){0};
    expect_done(process, process_call(process, export_metadata, metadata, sizeof *metadata));
}

void process_introduce(struct process *newcomer, struct process *to)
{
    struct metadata metadata;
    process_export(newcomer, &metadata);
    expect_done(to, process_call(to, add_peer, &metadata, sizeof metadata));
}

static kvf_status close_agent(kvf_agent *agent, void *argument)
{
    (void)argument;
    kvf_agent_close(agent);
    return KVF_OK;
}

void process_close_agent(struct process *process)
{
    process_call(process, close_agent, &(char){0}, 1);
}

static kvf_status receive(kvf_agent *agent, void *timeout_ms)
{
    struct kvf_notification *notification = NULL;
    kvf_status status = kvf_notification_receive(agent, *(int64_t *)timeout_ms, &notification);
    kvf_free(notification);
    return status;
}

bool process_is_notified(struct process *process, int64_t timeout_ms)
{
    kvf_status status = process_call(process, receive, &timeout_ms, sizeof timeout_ms);
    require(status >= KVF_OK);
    return status == KVF_OK;
}

struct knob {
    char name[32];
    long value;
};

static kvf_status set_knob(kvf_agent *agent, void *argument)
{
    (void)agent;
    const struct knob *knob = argument;
    fake_cuda_set(knob->name, knob->value);
    return KVF_OK;
}

static kvf_status read_counter(kvf_agent *agent, void *argument)
{
    (void)agent;
    struct knob *knob = argument;
    knob->value = fake_cuda_count(knob->name);
    return KVF_OK;
}

static long use_knob(struct process *process, process_function *function, const char *name,
                     long value)
{
    struct knob knob = {.value = value};
    snprintf(knob.name, sizeof knob.name, "%s", name);
    process_call(process, function, &knob, sizeof knob);
    return knob.value;
}

void process_set(struct process *process, const char *setting, long value)
{
    use_knob(process, set_knob, setting, value);
}

long process_count(struct process *process, const char *counter)
{
    return use_knob(process, read_counter, counter, 0);
}

void need_fake_cuda(void)
{
    if (!fake_cuda_is_loaded())
        skip();
}
