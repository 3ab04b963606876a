#include "metadata/exchange/server.h"

#include "base/error.h"
#include "base/list.h"
#include "metadata/exchange/session.h"
#include "metadata/exchange/sockets.h"
#include "metadata/exchange/waiting.h"
#include "metadata/exchange/wire.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Past either limit, the client that has been quiet for longest is dropped. */
#define MOST_CLIENTS 256
#define MOST_HELD_BYTES (2 * KVF_MAX_METADATA_BYTES)

#define MAX_WAITING_CLIENTS 64

#define ACCEPT_PAUSE_NS (100 * MILLISECOND)

struct client {
    struct kvf_watch watch;
    struct list node;
    struct server *server;
    uint64_t deadline;
    struct session session;
    size_t head_bytes, payload_bytes; /* of the request so far */
    size_t sent, held;

    /* A request that must wait for a peer is served by a thread, so that it holds up no other. */
    pthread_t thread;
    bool must_wait;
    atomic_bool has_waited;
};

struct server {
    kvf_agent *agent;
    const char *secret;
    struct sockets sockets;
    struct kvf_watch entrance;
    struct poller poller;
    int stop_fd;
    pthread_t thread;
    struct list clients; /* the most recently active comes last */
    struct list waiting; /* clients that a thread serves. They count only in waiting_count */
    struct kvf_watch waited;
    size_t client_count, waiting_count, held;
    uint64_t paused_until;
    bool warned, warned_of_other_hosts;
};

static void drop_client(struct server *server, struct client *client)
{
    poller_watch(&server->poller, &client->watch, 0);
    close_fd(&client->watch.fd);
    list_remove(&client->node);
    server->client_count--;
    server->held -= client->held;
    free(client->session.buffer.data);
    free(client);
}

static void drop_quietest(struct server *server)
{
    drop_client(server, CONTAINER_OF(list_pop(&server->clients), struct client, node));
}

static void run_command(struct client *client, bool may_wait)
{
    client->must_wait = !session_serve(&client->session, may_wait);
    client->head_bytes = 0;
    client->payload_bytes = 0;
    if (client->session.is_trusted)
        client->deadline = clock_ns() + PATIENCE_NS;
}

/* These two return what send() and recv() do. Memory is taken as bytes come, not as announced. */
static ssize_t read_some(struct client *client)
{
    struct session *session = &client->session;
    ssize_t moved;
    if (client->head_bytes < sizeof session->head) {
        moved = recv(client->watch.fd, (char *)&session->head + client->head_bytes,
                     sizeof session->head - client->head_bytes, 0);
        if (moved <= 0)
            return moved;
        client->head_bytes += (size_t)moved;
        if (client->head_bytes < sizeof session->head)
            return moved;
        if (!session_has_request(session)) {
            kvf_log(KVF_LOG_INFO, "the listener dropped a client that sent no valid request");
            return 0;
        }
    } else {
        char piece[64 * KIB];
        uint64_t missing = frame_payload_bytes(&session->head) - client->payload_bytes;
        moved = recv(client->watch.fd, piece, min_u64(missing, sizeof piece), 0);
        if (moved <= 0)
            return moved;
        client->payload_bytes += (size_t)moved;
        if (session_keeps_payload(session))
            write_raw(&session->buffer, piece, (size_t)moved);
    }
    if (!session->buffer.failed && client->payload_bytes == frame_payload_bytes(&session->head))
        run_command(client, false);
    return session->buffer.failed ? 0 : moved;
}

static ssize_t write_some(struct client *client)
{
    struct session *session = &client->session;
    ssize_t moved = send(client->watch.fd, session->buffer.data + client->sent,
                         session->buffer.length - client->sent, MSG_NOSIGNAL);
    if (moved <= 0)
        return moved;
    client->sent += (size_t)moved;
    if (client->sent == session->buffer.length) {
        session_empty_buffer(session);
        client->sent = 0;
        session->answering = false;
    }
    return moved;
}

static void *serve_waiting(void *argument)
{
    struct client *client = argument;
    int waited_fd = client->server->waited.fd;
    run_command(client, true);
    atomic_store(&client->has_waited, true);
    event_raise(waited_fd);
    return NULL;
}

/* Returns false if there is no thread for it. */
static bool start_waiting(struct server *server, struct client *client)
{
    atomic_store(&client->has_waited, false);
    if (server->waiting_count == MAX_WAITING_CLIENTS ||
        thread_start("kvf-client", serve_waiting, client, &client->thread))
        return false;
    poller_watch(&server->poller, &client->watch, 0);
    list_remove(&client->node);
    list_append(&server->waiting, &client->node);
    server->client_count--;
    server->waiting_count++;
    server->held -= client->held;
    client->held = 0;
    return true;
}

static void end_waiting(struct server *server, struct client *client)
{
    pthread_join(client->thread, NULL);
    list_remove(&client->node);
    list_append(&server->clients, &client->node);
    server->waiting_count--;
    server->client_count++;
    if (poller_watch(&server->poller, &client->watch,
                     client->session.answering ? EPOLLOUT : EPOLLIN))
        drop_client(server, client);
}

static bool take_back_clients(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct server *server = CONTAINER_OF(watch, struct server, waited);
    event_clear(watch->fd);
    LIST_FOR_EACH (node, &server->waiting) {
        struct client *client = CONTAINER_OF(node, struct client, node);
        if (atomic_load(&client->has_waited))
            end_waiting(server, client);
    }
    return true;
}

static bool serve_client(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct client *client = CONTAINER_OF(watch, struct client, watch);
    struct server *server = client->server;
    ssize_t moved = client->session.answering ? write_some(client) : read_some(client);
    if (moved < 0 && errno == EAGAIN)
        return false;
    if (client->must_wait && start_waiting(server, client))
        return true;
    if (client->must_wait)
        session_refuse_busy(&client->session);
    client->must_wait = false;
    if (moved <= 0 ||
        poller_watch(&server->poller, watch, client->session.answering ? EPOLLOUT : EPOLLIN)) {
        drop_client(server, client);
        return true;
    }
    if (client->session.is_trusted)
        client->deadline = extend_deadline(client->deadline, (size_t)moved, PATIENCE_NS);
    server->held += client->session.buffer.length - client->held;
    client->held = client->session.buffer.length;
    list_remove(&client->node);
    list_append(&server->clients, &client->node);
    while (server->held > MOST_HELD_BYTES)
        drop_quietest(server);
    return true;
}

static void pause_accepting(struct server *server)
{
    if (!server->warned)
        kvf_log(KVF_LOG_WARN, "the listener on port %d cannot accept: %s",
                server->sockets.service.port, errno_text(errno));
    server->warned = true;
    poller_watch(&server->poller, &server->entrance, 0);
    server->paused_until = clock_ns() + ACCEPT_PAUSE_NS;
}

/* Metadata opens all registered memory, so other hosts get it only if the user has said so. Their
 * connections are accepted all the same, so that they learn why. */
static bool trusts_at_once(struct server *server, int fd)
{
    if (server->secret)
        return false;
    if (server->sockets.is_named || socket_is_from_this_host(fd))
        return true;
    if (!server->warned_of_other_hosts)
        kvf_log(KVF_LOG_WARN, "the listener on port %d refused another host: " OWN_HOST_ONLY,
                server->sockets.service.port);
    server->warned_of_other_hosts = true;
    return false;
}

static bool accept_client(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct server *server = CONTAINER_OF(watch, struct server, entrance);
    int fd = service_accept(&server->sockets.service);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
            pause_accepting(server);
        return false;
    }
    server->warned = false;
    struct client *client = calloc(1, sizeof *client);
    if (!client) {
        close_fd(&fd);
        return false;
    }
    if (server->client_count >= MOST_CLIENTS)
        drop_quietest(server);
    client->watch = (struct kvf_watch){.handle = serve_client, .fd = fd};
    client->server = server;
    client->session = (struct session){
        .agent = server->agent, .secret = server->secret, .is_trusted = trusts_at_once(server, fd)};
    client->deadline = clock_ns() + PATIENCE_NS;
    list_append(&server->clients, &client->node);
    server->client_count++;
    if (poller_watch(&server->poller, &client->watch, EPOLLIN))
        drop_client(server, client);
    return true;
}

/* Returns when it is next due. */
static uint64_t run_timers(struct server *server)
{
    uint64_t now = clock_ns();
    if (server->paused_until <= now)
        server->paused_until = poller_watch(&server->poller, &server->entrance, EPOLLIN)
                                   ? now + ACCEPT_PAUSE_NS
                                   : NEVER;
    uint64_t due = server->paused_until;
    LIST_FOR_EACH (node, &server->clients) {
        struct client *client = CONTAINER_OF(node, struct client, node);
        if (client->deadline <= now)
            drop_client(server, client);
        else
            due = min_u64(due, client->deadline);
    }
    return due;
}

static void *serve(void *argument)
{
    struct server *server = argument;
    struct pollfd fds[] = {{server->stop_fd, POLLIN, 0}, {server->poller.fd, POLLIN, 0}};
    while (!poll_until(fds, COUNT_OF(fds), run_timers(server)) || !fds[0].revents)
        poller_dispatch(&server->poller);
    return NULL;
}

static void server_free(struct server *server)
{
    sockets_close(&server->sockets, server->agent);
    LIST_FOR_EACH (node, &server->waiting)
        end_waiting(server, CONTAINER_OF(node, struct client, node));
    while (server->client_count)
        drop_quietest(server);
    close_fd(&server->poller.fd);
    close_fd(&server->stop_fd);
    close_fd(&server->waited.fd);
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
    server->poller.fd = server->stop_fd = -1;
    server->waited = (struct kvf_watch){.handle = take_back_clients, .fd = -1};
    list_init(&server->clients);
    list_init(&server->waiting);

    kvf_status status = sockets_open(&server->sockets, agent, addresses, port);
    server->entrance =
        (struct kvf_watch){.handle = accept_client, .fd = server->sockets.service.fd};
    if (!status)
        status = poller_open(&server->poller);
    if (!status)
        status = event_open(&server->stop_fd);
    if (!status)
        status = event_open(&server->waited.fd);
    if (!status)
        status = poller_watch(&server->poller, &server->waited, EPOLLIN);
    if (!status)
        status = thread_start("kvf-listener", serve, server, &server->thread);
    if (status) {
        server_free(server);
        return status;
    }
    *server_out = server;
    return KVF_OK;
}

int server_port(const struct server *server)
{
    return server->sockets.service.port;
}

void server_stop(struct server *server)
{
    event_raise(server->stop_fd);
    pthread_join(server->thread, NULL);
    server_free(server);
}
