#include "party.h"

#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct order {
    uintptr_t function; /* from party_serve(), since the program is loaded at another address */
    kvf_status status;
    char error[512];
    _Alignas(16) char argument[8 * KIB];
};

static kvf_agent *make_party_agent(const char *name)
{
    const char *backend = getenv(PARTY_BACKEND);
    return make_agent(name, NULL, backend ? backend : "TCP", NULL);
}

struct party party_here(const char *name)
{
    return (struct party){.name = name, .agent = make_party_agent(name)};
}

struct party party_spawn(const char *name, const char *setting)
{
    char program[PATH_MAX] = "";
    int sockets[2];
    require(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    char *arguments[] = {
        "env", setting ? (char *)setting : "--", program, PARTY_ARGUMENT, (char *)name, NULL};
    struct party party = {.name = name, .socket = sockets[0]};
    require(posix_spawnp(&party.pid, "env", &actions, NULL, arguments, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    return party;
}

int party_serve(const char *name)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    application_load(); /* one test has no driver */
    kvf_agent *agent = make_party_agent(name);
    struct order order;
    while (recv(STDIN_FILENO, &order, sizeof order, 0) == sizeof order) {
        party_function *function = (party_function *)((uintptr_t)party_serve + order.function);
        order.status = function(agent, order.argument);
        snprintf(order.error, sizeof order.error, "%s", kvf_last_error());
        require(send(STDIN_FILENO, &order, sizeof order, MSG_NOSIGNAL) == sizeof order);
    }
    kvf_agent_destroy(agent);
    return 0;
}

static int await_change(const struct party *party, int options)
{
    int status = 0;
    require(waitpid(party->pid, &status, options) == party->pid);
    return status;
}

void party_end(struct party *party)
{
    kvf_agent_destroy(party->agent);
    party->agent = NULL;
    if (party->pid) {
        close(party->socket);
        assert_int_equal(await_change(party, 0), 0);
    }
    party->pid = 0;
}

void party_kill(struct party *party)
{
    require(party->pid > 0 && kill(party->pid, SIGKILL) == 0);
    await_change(party, 0);
    close(party->socket);
    party->pid = 0;
}

void party_freeze(const struct party *party)
{
    require(party->pid > 0 && kill(party->pid, SIGSTOP) == 0);
    int status = await_change(party, WUNTRACED);
    require(WIFSTOPPED(status));
}

void party_thaw(const struct party *party)
{
    require(party->pid > 0 && kill(party->pid, SIGCONT) == 0);
}

kvf_status party_call(struct party *party, party_function *function, void *argument, size_t size)
{
    struct order order = {.function = (uintptr_t)function - (uintptr_t)party_serve};
    require(size <= sizeof order.argument);
    memcpy(order.argument, argument, size);
    if (party->pid) {
        require(send(party->socket, &order, sizeof order, MSG_NOSIGNAL) == sizeof order);
        require(recv(party->socket, &order, sizeof order, 0) == sizeof order);
    } else {
        order.status = function(party->agent, order.argument);
        snprintf(order.error, sizeof order.error, "%s", kvf_last_error());
    }
    memcpy(argument, order.argument, size);
    memcpy(party->error, order.error, sizeof party->error);
    return order.status;
}

void check_party(const struct party *party, kvf_status got, kvf_status wanted, const char *naming,
                 const char *file, int line)
{
    if (got != wanted) {
        print_error("%s at '%s' (%s), not %s\n", kvf_status_name(got), party->name,
                    got < 0 ? party->error : "", kvf_status_name(wanted));
        give_up("wrong status", file, line);
    }
    check_text(party->error, naming, file, line);
}

struct metadata {
    size_t length;
    char bytes[4 * KIB];
};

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

void party_introduce(struct party *newcomer, struct party *to)
{
    struct metadata metadata = {0};
    expect_done(newcomer, party_call(newcomer, export_metadata, &metadata, sizeof metadata));
    expect_done(to, party_call(to, add_peer, &metadata, sizeof metadata));
}

static kvf_status close_agent(kvf_agent *agent, void *argument)
{
    (void)argument;
    kvf_agent_close(agent);
    return KVF_OK;
}

void party_close_agent(struct party *party)
{
    party_call(party, close_agent, &(char){0}, 1);
}

static kvf_status receive(kvf_agent *agent, void *timeout_ms)
{
    struct kvf_notification *notification = NULL;
    kvf_status status = kvf_notification_receive(agent, *(int64_t *)timeout_ms, &notification);
    kvf_free(notification);
    return status;
}

bool party_is_notified(struct party *party, int64_t timeout_ms)
{
    kvf_status status = party_call(party, receive, &timeout_ms, sizeof timeout_ms);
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
    standin_set(knob->name, knob->value);
    return KVF_OK;
}

static kvf_status read_counter(kvf_agent *agent, void *argument)
{
    (void)agent;
    struct knob *knob = argument;
    knob->value = standin_count(knob->name);
    return KVF_OK;
}

static long use_knob(struct party *party, party_function *function, const char *name, long value)
{
    struct knob knob = {.value = value};
    snprintf(knob.name, sizeof knob.name, "%s", name);
    party_call(party, function, &knob, sizeof knob);
    return knob.value;
}

void party_set(struct party *party, const char *setting, long value)
{
    use_knob(party, set_knob, setting, value);
}

long party_count(struct party *party, const char *counter)
{
    return use_knob(party, read_counter, counter, 0);
}

void need_standin(void)
{
    if (!standin_is_loaded())
        skip();
}

void need_two_gpus(void)
{
    int count = 0;
    expect_cuda(app.init(0));
    expect_cuda(app.device_count(&count));
    if (count < 2)
        skip();
}
