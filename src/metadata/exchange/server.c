#include "metadata/exchange/server.h"

#include "metadata/exchange/nvidia_peer.h"
#include "metadata/exchange/session.h"
#include "metadata/exchange/sockets.h"
#include "metadata/exchange/tcp_client.h"
#include "metadata/peers.h"

#include <netinet/tcp.h>
#include <stdlib.h>

/* Past either limit, the client that has been idle for longest is evicted. */
#define MAX_CLIENTS 256
#define MAX_BUFFERED_BYTES (2 * KVF_MAX_METADATA_BYTES)

#define MAX_BLOCKED_CLIENTS 64

struct client {
    struct session session;
    size_t head_bytes, payload_bytes; /* of the request so far */

    /* A request that must wait for a peer gets a thread, so that it holds up no other client. */
    pthread_t thread;
    bool must_wait;
    atomic_bool is_served;
};

struct server {
    struct service service;
    kvf_agent *agent;
    const char *secret;
    bool has_named_addresses, warned_of_other_hosts, warned_of_nvidia;
    struct list blocked; /* the clients that have a thread, and cannot be evicted meanwhile */
    size_t blocked_count;
};

static void run_command(struct client *client, bool may_wait)
{
    client->must_wait = !session_serve(&client->session, may_wait);
    client->head_bytes = 0;
    client->payload_bytes = 0;
    if (client->session.is_trusted)
        client->session.io.pending.deadline_ns = clock_ns() + IO_TIMEOUT_NS;
}

/* Returns what recv() does. Memory is allocated as bytes arrive, not as they are announced. */
static ssize_t receive_some(struct client *client)
{
    struct session *session = &client->session;
    ssize_t moved;
    if (client->head_bytes < sizeof session->head) {
        moved = recv(session->io.watch.fd, (char *)&session->head + client->head_bytes,
                     sizeof session->head - client->head_bytes, 0);
        if (moved <= 0)
            return moved;
        client->head_bytes += (size_t)moved;
        if (client->head_bytes < sizeof session->head)
            return moved;
        if (!session_parse_head(session)) {
            kvf_log(KVF_LOG_INFO, "the listener dropped a client that sent no valid request");
            return 0;
        }
    } else {
        char piece[64 * KIB];
        uint64_t missing = frame_payload_bytes(&session->head) - client->payload_bytes;
        moved = recv(session->io.watch.fd, piece, min_u64(missing, sizeof piece), 0);
        if (moved <= 0)
            return moved;
        client->payload_bytes += (size_t)moved;
        if (session_keeps_payload(session))
            write_raw(&session->io.buffer, piece, (size_t)moved);
    }
    if (!session->io.buffer.failed &&
        client->payload_bytes == frame_payload_bytes(&session->head)) {
        struct server *server = CONTAINER_OF(session->io.service, struct server, service);
        server->warned_of_nvidia = server->warned_of_nvidia || warn_of_nvidia_client(session);
        run_command(client, false);
    }
    return session->io.buffer.failed ? 0 : moved;
}

static void *serve_blocked(void *argument)
{
    struct client *client = argument;
    int wake_fd = client->session.io.service->wake_fd;
    run_command(client, true);
    atomic_store(&client->is_served, true);
    event_raise(wake_fd);
    return NULL;
}

/* Returns false if there is no thread for the client. */
static bool block(struct server *server, struct client *client)
{
    atomic_store(&client->is_served, false);
    if (server->blocked_count == MAX_BLOCKED_CLIENTS ||
        thread_start("kvf-client", serve_blocked, client, &client->thread))
        return false;
    poller_watch(&server->service.poller, &client->session.io.watch, 0);
    list_remove(&client->session.io.pending.node);
    list_append(&server->blocked, &client->session.io.pending.node);
    server->blocked_count++;
    return true;
}

/* Takes back the clients that have been served, and once the service has stopped, all of them. */
static uint64_t unblock_clients(struct service *service)
{
    struct server *server = CONTAINER_OF(service, struct server, service);
    LIST_FOR_EACH (node, &server->blocked) {
        struct client *client = CONTAINER_OF(node, struct client, session.io.pending.node);
        if (atomic_load(&service->is_running) && !atomic_load(&client->is_served))
            continue;
        pthread_join(client->thread, NULL);
        list_remove(node);
        list_append(&service->listener.pending, node);
        server->blocked_count--;
        service_continue(&client->session.io, true);
    }
    return NEVER;
}

/* Metadata opens all registered memory, so other hosts get it only if the user has said so. Their
 * connections are accepted all the same, so that they learn why. */
static void begin_session(struct server *server, struct session *session)
{
    session->agent = server->agent;
    session->secret = server->secret;
    if (server->secret)
        return;
    session->is_trusted =
        server->has_named_addresses || socket_is_from_this_host(session->io.watch.fd);
    if (!session->is_trusted && !server->warned_of_other_hosts)
        kvf_log(KVF_LOG_WARN, "the listener on port %d refused another host: " OWN_HOST_ONLY,
                server->service.port);
    server->warned_of_other_hosts |= !session->is_trusted;
}

static size_t buffered_bytes(const struct listener *listener)
{
    size_t bytes = 0;
    LIST_FOR_EACH (node, &listener->pending)
        bytes += CONTAINER_OF(node, struct service_client, pending.node)->buffer.length;
    return bytes;
}

static bool serve_client(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct client *client = CONTAINER_OF(watch, struct client, session.io.watch);
    struct service_client *io = &client->session.io;
    struct server *server = CONTAINER_OF(io->service, struct server, service);
    if (!client->session.agent)
        begin_session(server, &client->session);
    ssize_t moved = io->is_responding ? service_send(io) : receive_some(client);
    if (moved < 0 && errno == EAGAIN)
        return false;
    if (client->must_wait && block(server, client))
        return true;
    if (client->must_wait)
        session_finish(&client->session,
                       KVF_FAIL(KVF_ERR_BUSY, "it has no thread to spare for the request"));
    client->must_wait = false;
    if (!service_continue(io, moved > 0))
        return true;
    if (client->session.is_trusted)
        io->pending.deadline_ns =
            extend_deadline(io->pending.deadline_ns, (size_t)moved, IO_TIMEOUT_NS);
    struct listener *listener = &server->service.listener;
    list_remove(&io->pending.node);
    list_append(&listener->pending, &io->pending.node);
    while (buffered_bytes(listener) > MAX_BUFFERED_BYTES)
        listener_evict_first(listener);
    return true;
}

static void tune(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* A client then arrives with its request, and is served before others can evict it. */
    setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){1}, sizeof(int));
}

static const struct service_ops ops = {
    .thread_name = "kvf-listener",
    .client_bytes = sizeof(struct client),
    .max_clients = MAX_CLIENTS,
    .timeout_ns = IO_TIMEOUT_NS,
    .serve = serve_client,
    .tick = unblock_clients,
    .tune = tune,
};

void server_stop(struct server *server)
{
    if (!server->has_named_addresses)
        agent_release_service(server->agent, &server->service);
    service_stop(&server->service);
    unblock_clients(&server->service);
    service_destroy(&server->service);
    free(server);
}

kvf_status server_start(kvf_agent *agent, const char *secret, const char *addresses, int port,
                        struct server **server_out)
{
    struct server *server = calloc(1, sizeof *server);
    if (!server)
        return FAIL_NO_MEMORY("a listener");
    server->agent = agent;
    server->secret = secret;
    list_init(&server->blocked);
    kvf_status status = service_init(&server->service, &ops, (uint16_t)port);
    for (struct word host; !status && next_word(&addresses, ',', &host);)
        status = listen_on_host(&server->service, host);
    server->has_named_addresses = server->service.listener.count > 0;
    if (!status && !server->has_named_addresses)
        status = agent_confine_service(agent, &server->service);
    if (!status)
        status = service_start(&server->service);
    if (status)
        server_stop(server);
    else
        *server_out = server;
    return status;
}

int server_port(const struct server *server)
{
    return server->service.port;
}
