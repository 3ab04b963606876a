/* Any number of processes meet through etcd, by the library's metadata exchange.
 *
 * One agent, the leader, is published under the group's name. It answers any agent's metadata with
 * a rendezvous message, which names its listener. A process that finds no leader, or one that does
 * not answer, as after a crash, publishes its own. If several do so at once, one stays in etcd, and
 * the others find it at their next attempt. */
#include <errno.h>
#include <inttypes.h>
#include <kvferry/exchange.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bench/rendezvous.h"

#define NAME_PREFIX "kvferry-bench:"
#define FETCH_MS 500
#define ANSWER_MS 3000
#define STEP_MS 50
#define ACCEPT_MS 1000

struct etcd_agent {
    kvf_agent *agent;
    kvf_exchange *exchange;
};

struct leader {
    struct etcd_agent etcd; /* all NULL while we are not the leader */
    struct listener listener;
    struct rendezvous rendezvous;
    pthread_t thread;
    atomic_bool is_stopping;
};

static struct etcd_agent etcd_agent_open(const char *name)
{
    struct etcd_agent etcd;
    struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
    require(kvf_agent_create(name, &opts, &etcd.agent), "create an agent");
    require(kvf_agent_add_backend(etcd.agent, "TCP", NULL, 0), "start the TCP backend");
    if (kvf_exchange_create(etcd.agent, NULL, &etcd.exchange) != KVF_OK)
        refuse("cannot use --etcd_endpoints: %s", kvf_last_error());
    return etcd;
}

static void etcd_agent_close(struct etcd_agent *etcd)
{
    kvf_exchange_destroy(etcd->exchange);
    kvf_agent_destroy(etcd->agent);
    *etcd = (struct etcd_agent){0};
}

static void *answer_clients(void *argument)
{
    struct leader *leader = argument;
    kvf_agent *agent = leader->etcd.agent;
    while (!atomic_load(&leader->is_stopping)) {
        struct kvf_notification *request;
        if (kvf_notification_receive(agent, STEP_MS, &request) != KVF_OK)
            continue;
        /* Errors are ignored, since a client that gets no answer asks again. */
        if (kvf_peer_add(agent, request->message, request->length, NULL) == KVF_OK) {
            kvf_notification_send(agent, request->sender, &leader->rendezvous,
                                  sizeof leader->rendezvous, NULL);
            kvf_peer_remove(agent, request->sender);
        }
        kvf_free(request);
    }
    return NULL;
}

static void start_leading(struct leader *leader, const struct flags *flags, const char *name)
{
    leader->rendezvous = rendezvous_listen(flags, &leader->listener);
    leader->etcd = etcd_agent_open(name);
    atomic_store(&leader->is_stopping, false);
    leader->thread = start_thread(answer_clients, leader);
}

static void stop_leading(struct leader *leader)
{
    if (!leader->etcd.agent)
        return;
    atomic_store(&leader->is_stopping, true);
    pthread_join(leader->thread, NULL);
    etcd_agent_close(&leader->etcd);
    listener_close(&leader->listener);
}

static bool await_rendezvous(kvf_agent *agent, const char *leader, struct rendezvous *rendezvous)
{
    for (int waited_ms = 0; waited_ms < ANSWER_MS; waited_ms += STEP_MS) {
        struct kvf_notification *answer;
        if (kvf_notification_receive(agent, STEP_MS, &answer) == KVF_OK) {
            bool is_whole = answer->length == sizeof *rendezvous;
            if (is_whole)
                memcpy(rendezvous, answer->message, sizeof *rendezvous);
            kvf_free(answer);
            return is_whole;
        }
        if (kvf_peer_check(agent, leader, KVF_MEM_DRAM, NULL, 0) != KVF_OK)
            break;
    }
    return false;
}

enum reply {
    NO_LEADER,
    SILENT_LEADER,
    ANSWERED,
};

static enum reply ask_leader(const char *leader, struct rendezvous *rendezvous)
{
    char name[40];
    snprintf(name, sizeof name, "kvferry-bench-client-%" PRIx64, secure_random());
    struct etcd_agent client = etcd_agent_open(name);
    enum reply reply = NO_LEADER;
    require(kvf_exchange_fetch(client.exchange, leader, NULL, 0, NULL), "ask etcd");
    if (kvf_exchange_wait(client.exchange, leader, FETCH_MS) == KVF_OK) {
        void *metadata;
        size_t length;
        require(kvf_metadata_export(client.agent, NULL, &metadata, &length), "export metadata");
        bool is_sent =
            kvf_notification_send(client.agent, leader, metadata, length, NULL) == KVF_OK;
        reply = is_sent && await_rendezvous(client.agent, leader, rendezvous) ? ANSWERED
                                                                              : SILENT_LEADER;
        kvf_free(metadata);
    }
    etcd_agent_close(&client);
    return reply;
}

/* Returns whether the group is complete. */
static bool try_as_leader(struct leader *leader, struct group *group, const char *name,
                          bool is_published)
{
    if (!leader->etcd.agent)
        start_leading(leader, group->flags, name);
    kvf_status status =
        is_published ? KVF_OK : kvf_exchange_send(leader->etcd.exchange, NULL, 0, NULL, NULL);
    if (status == KVF_ERR_NAME_TAKEN)
        return false;
    require(status, "use --etcd_endpoints");
    if (!listener_accept(&leader->listener, group, ACCEPT_MS))
        return false;
    /* If invalidating fails, the next run finds a silent leader and replaces it. */
    kvf_exchange_invalidate(leader->etcd.exchange, NULL, 0);
    listener_assign_ranks(&leader->listener, group);
    stop_leading(leader);
    return true;
}

void group_join_by_etcd(struct group *group)
{
    const struct flags *flags = group->flags;
    char name[KVF_MAX_NAME_BYTES + 1];
    if (snprintf(name, sizeof name, NAME_PREFIX "%s", flags->benchmark_group) >= (int)sizeof name)
        refuse("--benchmark_group has over %zu bytes", sizeof name - sizeof NAME_PREFIX);
    setenv("NIXL_ETCD_ENDPOINTS", flags->etcd_endpoints, 1);
    setenv("NIXL_TCPSTORE_ENDPOINT", "", 1);

    struct leader leader = {0};
    const char *hint = "";
    bool has_reported = false;
    uint64_t deadline_ns = now_ns() + flags->peer_timeout * SECOND_NS;
    do {
        struct rendezvous rendezvous = {0};
        enum reply reply = ask_leader(name, &rendezvous);
        if (reply == SILENT_LEADER)
            hint =
                "; one that was listed there did not answer, so it has ended or cannot be reached";
        if (reply == ANSWERED && rendezvous.password != leader.rendezvous.password) {
            stop_leading(&leader);
            if (rendezvous_join(&rendezvous, deadline_ns, group))
                return;
            if (errno != EINPROGRESS)
                hint = "; the first of them has ended, or its port cannot be reached";
            usleep(STEP_MS * 1000);
        } else if (try_as_leader(&leader, group, name, reply == ANSWERED)) {
            return;
        } else if (!has_reported) {
            fprintf(stderr, "kvferry: waiting for %" PRIu64 " processes in all, in group '%s'\n",
                    rank_count(flags), flags->benchmark_group);
            has_reported = true;
        }
    } while (now_ns() < deadline_ns);

    if (leader.etcd.agent)
        kvf_exchange_invalidate(leader.etcd.exchange, NULL, 0);
    fail("the %" PRIu64
         " processes of --benchmark_group '%s' did not all come to %s within %" PRIu64
         " s (--peer_timeout)%s",
         rank_count(flags), flags->benchmark_group, flags->etcd_endpoints, flags->peer_timeout,
         hint);
}
