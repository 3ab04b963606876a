/* Any number of processes meet through etcd, by the library's metadata exchange.
 *
 * One agent, the host, is published under the group's name. Whoever sends it its own metadata gets
 * an invitation to its process's door. A process that finds no host, or one that does not answer,
 * as after a crash, publishes its own. When several do so at once one stays in etcd, and the
 * others see that when they ask again. */
#include <errno.h>
#include <inttypes.h>
#include <kvferry/exchange.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bench/invitation.h"

#define NAME_PREFIX "kvferry-bench:"
#define FETCH_MS 500
#define ANSWER_MS 3000
#define STEP_MS 50
#define ADMIT_MS 1000

struct caller {
    kvf_agent *agent;
    kvf_exchange *exchange;
};

struct host {
    struct caller caller; /* all NULL while we are not the host */
    struct door door;
    struct invitation invitation;
    pthread_t thread;
    atomic_bool is_stopping;
};

static struct caller caller_open(const char *name)
{
    struct caller caller;
    struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
    require(kvf_agent_create(name, &opts, &caller.agent), "create an agent");
    require(kvf_agent_add_backend(caller.agent, "TCP", NULL, 0), "start the TCP backend");
    if (kvf_exchange_create(caller.agent, NULL, &caller.exchange) != KVF_OK)
        refuse("cannot use --etcd_endpoints: %s", kvf_last_error());
    return caller;
}

static void caller_close(struct caller *caller)
{
    kvf_exchange_destroy(caller->exchange);
    kvf_agent_destroy(caller->agent);
    *caller = (struct caller){0};
}

static void *hand_out_invitations(void *argument)
{
    struct host *host = argument;
    kvf_agent *agent = host->caller.agent;
    while (!atomic_load(&host->is_stopping)) {
        struct kvf_notification *request;
        if (kvf_notification_receive(agent, STEP_MS, &request) != KVF_OK)
            continue;
        /* Whoever gets no answer asks again. */
        if (kvf_peer_add(agent, request->message, request->length, NULL) == KVF_OK) {
            kvf_notification_send(agent, request->sender, &host->invitation,
                                  sizeof host->invitation, NULL);
            kvf_peer_remove(agent, request->sender);
        }
        kvf_free(request);
    }
    return NULL;
}

static void start_hosting(struct host *host, const struct flags *flags, const char *name)
{
    host->invitation = invitation_open_door(flags, &host->door);
    host->caller = caller_open(name);
    atomic_store(&host->is_stopping, false);
    host->thread = start_thread(hand_out_invitations, host);
}

static void stop_hosting(struct host *host)
{
    if (!host->caller.agent)
        return;
    atomic_store(&host->is_stopping, true);
    pthread_join(host->thread, NULL);
    caller_close(&host->caller);
    door_close(&host->door);
}

static bool await_invitation(kvf_agent *agent, const char *host, struct invitation *invitation)
{
    for (int waited_ms = 0; waited_ms < ANSWER_MS; waited_ms += STEP_MS) {
        struct kvf_notification *answer;
        if (kvf_notification_receive(agent, STEP_MS, &answer) == KVF_OK) {
            bool is_whole = answer->length == sizeof *invitation;
            if (is_whole)
                memcpy(invitation, answer->message, sizeof *invitation);
            kvf_free(answer);
            return is_whole;
        }
        if (kvf_peer_check(agent, host, KVF_MEM_DRAM, NULL, 0) != KVF_OK)
            break;
    }
    return false;
}

enum finding {
    NO_HOST,
    SILENT_HOST,
    INVITED,
};

static enum finding ask_host(const char *host, struct invitation *invitation)
{
    char name[40];
    snprintf(name, sizeof name, "kvferry-bench-guest-%" PRIx64, unguessable_number());
    struct caller guest = caller_open(name);
    enum finding finding = NO_HOST;
    require(kvf_exchange_fetch(guest.exchange, host, NULL, 0, NULL), "ask etcd");
    if (kvf_exchange_wait(guest.exchange, host, FETCH_MS) == KVF_OK) {
        void *metadata;
        size_t length;
        require(kvf_metadata_export(guest.agent, NULL, &metadata, &length), "export metadata");
        bool is_sent = kvf_notification_send(guest.agent, host, metadata, length, NULL) == KVF_OK;
        finding =
            is_sent && await_invitation(guest.agent, host, invitation) ? INVITED : SILENT_HOST;
        kvf_free(metadata);
    }
    caller_close(&guest);
    return finding;
}

/* Returns whether the group is complete. */
static bool take_turn_as_host(struct host *host, struct group *group, const char *name,
                              bool is_published)
{
    if (!host->caller.agent)
        start_hosting(host, group->flags, name);
    kvf_status status =
        is_published ? KVF_OK : kvf_exchange_send(host->caller.exchange, NULL, 0, NULL, NULL);
    if (status == KVF_ERR_NAME_TAKEN)
        return false;
    require(status, "use --etcd_endpoints");
    if (!door_admit(&host->door, group, ADMIT_MS))
        return false;
    /* Should this fail, the entry is only a stale one to the next run. */
    kvf_exchange_invalidate(host->caller.exchange, NULL, 0);
    door_assign_ranks(&host->door, group);
    stop_hosting(host);
    return true;
}

void group_meet_by_etcd(struct group *group)
{
    const struct flags *flags = group->flags;
    char name[KVF_MAX_NAME_BYTES + 1];
    if (snprintf(name, sizeof name, NAME_PREFIX "%s", flags->benchmark_group) >= (int)sizeof name)
        refuse("--benchmark_group has over %zu bytes", sizeof name - sizeof NAME_PREFIX);
    setenv("NIXL_ETCD_ENDPOINTS", flags->etcd_endpoints, 1);
    setenv("NIXL_TCPSTORE_ENDPOINT", "", 1);

    struct host host = {0};
    const char *hint = "";
    bool has_spoken = false;
    uint64_t deadline_ns = now_ns() + flags->peer_timeout * SECOND_NS;
    do {
        struct invitation invitation = {0};
        enum finding finding = ask_host(name, &invitation);
        if (finding == SILENT_HOST)
            hint =
                "; one that was listed there did not answer, so it has ended or cannot be reached";
        if (finding == INVITED && invitation.password != host.invitation.password) {
            stop_hosting(&host);
            if (invitation_follow(&invitation, deadline_ns, group))
                return;
            if (errno != EINPROGRESS)
                hint = "; the first of them has ended, or its port cannot be reached";
            usleep(STEP_MS * 1000);
        } else if (take_turn_as_host(&host, group, name, finding == INVITED)) {
            return;
        } else if (!has_spoken) {
            fprintf(stderr, "kvferry: waiting for %" PRIu64 " processes in all, in group '%s'\n",
                    rank_count(flags), flags->benchmark_group);
            has_spoken = true;
        }
    } while (now_ns() < deadline_ns);

    if (host.caller.agent)
        kvf_exchange_invalidate(host.caller.exchange, NULL, 0);
    fail("the %" PRIu64
         " processes of --benchmark_group '%s' did not all come to %s within %" PRIu64
         " s (--peer_timeout)%s",
         rank_count(flags), flags->benchmark_group, flags->etcd_endpoints, flags->peer_timeout,
         hint);
}
