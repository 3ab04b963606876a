/* Who may connect to an agent, and how many. */
#include "relay/link.h"

#include "base/text.h"
#include "sys/clock.h"
#include "sys/identity.h"
#include "sys/listener.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_CONNECTIONS 16384
#define DEFAULT_INBOX_MIB 1024
#define MOST_HALF_OPEN 4096
#define LONGEST_GREETING_NS (60 * SECOND)

struct revocation {
    struct list node;
    char name[];
};

void admission_init(struct relay_agent *agent)
{
    pthread_mutex_init(&agent->revoked_lock, NULL);
    list_init(&agent->revoked);
}

kvf_status admission_configure(struct relay_agent *agent)
{
    uint64_t inbox_mib = DEFAULT_INBOX_MIB;
    agent->most_connections = DEFAULT_CONNECTIONS;
    agent->greeting_ns =
        agent->stall_ns ? min_u64(agent->stall_ns, LONGEST_GREETING_NS) : LONGEST_GREETING_NS;
    kvf_status status =
        env_number_between("KVFERRY_MAX_CONNECTIONS", 1, UINT32_MAX, &agent->most_connections);
    if (!status)
        status = env_number_between("KVFERRY_INBOX_MIB", 1, UINT32_MAX, &inbox_mib);
    agent->inbox.limit = inbox_mib * MIB;
    if (!status)
        status = random_id(&agent->alias);
    return status ? status : secret_load(&agent->secret);
}

void admission_destroy(struct relay_agent *agent)
{
    for (struct list *node; (node = list_pop(&agent->revoked));)
        free(CONTAINER_OF(node, struct revocation, node));
    pthread_mutex_destroy(&agent->revoked_lock);
    secret_free(agent->secret);
}

/* ---- Counting ---- */

static void stop_being_half_open(kvf_link *link)
{
    link->port->half_open_count -= link->in.is_half_open;
    link->in.is_half_open = false;
}

/* Anyone can reach the local socket, and each link there holds descriptors. On the network,
 * strangers are the carrier's to stop, and a whole fleet of peers may connect at once. */
static size_t most_half_open(const kvf_port *port)
{
    return port->descriptors ? most_strangers() : MOST_HALF_OPEN;
}

/* The oldest makes way, so that silent strangers cannot keep a peer out. */
static void drop_oldest_half_open(const kvf_port *port)
{
    LIST_FOR_EACH (node, &port->relay->links) {
        kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (link->port != port || !link->inbound || !link->in.is_half_open)
            continue;
        stop_being_half_open(link);
        kvf_link_break(link, KVF_ERR_LIMIT,
                       "over %zu connections have yet to finish their greeting",
                       most_half_open(port));
        link->other_side_is_gone = true; /* so that nothing waits for it */
        return;
    }
}

void link_arrive(kvf_link *link)
{
    if (link->port->half_open_count >= most_half_open(link->port))
        drop_oldest_half_open(link->port);
    link->port->half_open_count++;
    link->in.is_half_open = true;
}

void link_depart(kvf_link *link)
{
    stop_being_half_open(link);
    if (link->in.is_admitted)
        atomic_fetch_sub(&link->relay->agent->connections, 1);
}

void link_supersede(kvf_link *link)
{
    if (link->state == LINK_BROKEN)
        return;
    kvf_link_break(link, KVF_ERR_DISCONNECTED, "the initiator has connected anew");
    link->other_side_is_gone = !link_has_lent(link); /* it may have yet to unmap our memory */
}

/* ---- Revoking ---- */

static struct revocation *find_revocation(const struct relay_agent *agent, const char *name)
{
    LIST_FOR_EACH (node, &agent->revoked) {
        struct revocation *revocation = CONTAINER_OF(node, struct revocation, node);
        if (strcmp(revocation->name, name) == 0)
            return revocation;
    }
    return NULL;
}

kvf_status admission_revoke(struct relay_agent *agent, const char *name)
{
    struct revocation *revocation = malloc(sizeof *revocation + strlen(name) + 1);
    if (!revocation)
        return FAIL_NO_MEMORY("a revocation");
    memcpy(revocation->name, name, strlen(name) + 1);
    pthread_mutex_lock(&agent->revoked_lock);
    if (find_revocation(agent, name))
        free(revocation);
    else
        list_append(&agent->revoked, &revocation->node);
    pthread_mutex_unlock(&agent->revoked_lock);
    return KVF_OK;
}

void admission_restore(struct relay_agent *agent, const char *name)
{
    pthread_mutex_lock(&agent->revoked_lock);
    struct revocation *revocation = find_revocation(agent, name);
    if (revocation)
        list_remove(&revocation->node);
    pthread_mutex_unlock(&agent->revoked_lock);
    free(revocation);
}

static kvf_status fail_revoked(const char *name)
{
    return KVF_FAIL(KVF_ERR_DISCONNECTED, "the access of '%s' has been revoked", name);
}

kvf_status link_admit(kvf_link *link)
{
    struct relay_agent *agent = link->relay->agent;
    pthread_mutex_lock(&agent->revoked_lock);
    bool revoked = find_revocation(agent, link->in.name) != NULL;
    pthread_mutex_unlock(&agent->revoked_lock);
    link->in.tally.is_final = revoked;
    if (revoked)
        return fail_revoked(link->in.name);
    if (atomic_fetch_add(&agent->connections, 1) >= agent->most_connections) {
        atomic_fetch_sub(&agent->connections, 1);
        return KVF_FAIL(KVF_ERR_LIMIT,
                        "the target already has %" PRIu64 " connections (KVFERRY_MAX_CONNECTIONS)",
                        agent->most_connections);
    }
    stop_being_half_open(link);
    link->in.is_admitted = true;
    return KVF_OK;
}

bool relay_dismiss(struct relay *relay, const char *name)
{
    bool may_still_write = false;
    tallies_finalise(relay, name);
    LIST_FOR_EACH (node, &relay->links) {
        kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (!link_is_from(link, name))
            continue;
        link->in.is_owed_reason = link->in.tally.is_final = true;
        kvf_status status = fail_revoked(name);
        bool was_gone = link->other_side_is_gone;
        kvf_link_break(link, status, "%s", kvf_last_error());
        link->other_side_is_gone = was_gone;
        may_still_write |= link_has_batches(link) || link_has_lent(link) || link_has_hardware(link);
    }
    return may_still_write;
}
