#include "metadata/exchange/server.h"

#include "base/error.h"
#include "metadata/exchange/frame.h"
#include "metadata/exchange/sockets.h"
#include "metadata/exchange/waiting.h"
#include "metadata/exchange/wire.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <stdio.h>
#include <stdlib.h>

/* Past either limit, the client that has been quiet for longest is dropped. */
#define MOST_CLIENTS 256
#define MOST_HELD_BYTES (2 * KVF_MAX_METADATA_BYTES)

#define ACCEPT_PAUSE_NS (100 * MILLISECOND)

struct client {
    struct kvf_watch watch;
    struct list node;
    struct server *server;
    uint64_t deadline;
    struct frame_head head;
    size_t head_bytes, payload_bytes;
    struct writer buffer; /* the request's payload, then the answer */
    size_t sent, held;
    bool answering;
    bool is_dared, is_trusted;
    struct token challenge;
    char outcome[1 + ERROR_TEXT_BYTES]; /* the payload of a DONE */
};

struct entrance {
    struct kvf_watch watch;
    struct server *server;
};

struct server {
    kvf_agent *agent;
    const char *secret;
    struct sockets sockets;
    struct entrance entrances[MOST_SOCKETS];
    struct poller poller;
    int stop_fd;
    pthread_t thread;
    struct list clients; /* the most recently active comes last */
    size_t client_count, held;
    uint64_t paused_until;
    bool warned;
};

static void drop_client(struct server *server, struct client *client)
{
    poller_watch(&server->poller, &client->watch, 0);
    shutdown(client->watch.fd, SHUT_RDWR); /* a forked child may hold a copy */
    close_fd(&client->watch.fd);
    list_remove(&client->node);
    server->client_count--;
    server->held -= client->held;
    free(client->buffer.data);
    free(client);
}

static void drop_quietest(struct server *server)
{
    drop_client(server, CONTAINER_OF(list_pop(&server->clients), struct client, node));
}

static void empty_buffer(struct client *client)
{
    free(client->buffer.data);
    client->buffer = (struct writer){0};
}

static void set_outcome(struct client *client, kvf_status status)
{
    client->outcome[0] = (char)-status;
    snprintf(client->outcome + 1, sizeof client->outcome - 1, "%s", status ? kvf_last_error() : "");
}

static void answer(struct client *client, const char *command, const void *payload, size_t length)
{
    struct frame_head head = frame_head(command, length);
    write_raw(&client->buffer, &head, sizeof head);
    write_raw(&client->buffer, payload, length);
    client->answering = true;
    client->sent = 0;
}

static void answer_outcome(struct client *client)
{
    answer(client, "DONE", client->outcome, 1 + strlen(client->outcome + 1));
}

static kvf_status check_trusted(const struct client *client)
{
    if (!client->is_trusted)
        return KVF_FAIL(KVF_ERR_MISMATCH, "it has a KVFERRY_SECRET, and the client has none, or "
                                          "its kvferry is too old for one");
    return KVF_OK;
}

/* NIXL's agents listen before they have backends, and a client may be quicker than those. */
static kvf_status check_ready(kvf_agent *agent)
{
    if (!kvf_agent_backend(agent, 0))
        return KVF_FAIL(KVF_ERR_BUSY, "agent '%s' has no backend yet", kvf_agent_name(agent));
    return KVF_OK;
}

static void answer_failure(struct client *client, kvf_status status)
{
    set_outcome(client, status);
    answer_outcome(client);
}

static void answer_challenge(struct client *client)
{
    kvf_status status = client->server->secret
                            ? nonce_draw(&client->challenge)
                            : KVF_FAIL(KVF_ERR_MISMATCH, "it has no KVFERRY_SECRET");
    client->is_dared = !status;
    if (status)
        answer_failure(client, status);
    else
        answer(client, "DARE", &client->challenge, sizeof client->challenge);
}

static kvf_status authenticate(struct client *client, struct token *proof_out)
{
    struct credentials theirs;
    if (!client->is_dared || client->buffer.length != sizeof theirs)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the proof of KVFERRY_SECRET is out of turn");
    client->is_dared = false;
    memcpy(&theirs, client->buffer.data, sizeof theirs);
    struct claim claim = {CLIENT_ROLE, client->challenge, theirs.nonce, {NULL, 0}};
    kvf_status status = secret_verify(client->server->secret, &claim, &theirs.proof);
    claim.role = LISTENER_ROLE;
    return status ? status : secret_prove(client->server->secret, &claim, proof_out);
}

static void answer_proof(struct client *client)
{
    struct token proof;
    kvf_status status = authenticate(client, &proof);
    client->is_trusted |= !status;
    empty_buffer(client);
    if (status)
        answer_failure(client, status);
    else
        answer(client, "AUTH", &proof, sizeof proof);
}

static void answer_metadata(struct client *client)
{
    void *blob;
    size_t length;
    kvf_status status = check_trusted(client);
    if (!status)
        status = check_ready(client->server->agent);
    if (!status)
        status = kvf_metadata_export(client->server->agent, NULL, &blob, &length);
    if (status) {
        answer_failure(client, status);
        return;
    }
    answer(client, "LOAD", blob, length);
    kvf_free(blob);
}

static kvf_status add_peer(kvf_agent *agent, const struct writer *payload)
{
    kvf_status status = check_ready(agent);
    return status ? status : kvf_peer_add(agent, payload->data, payload->length, NULL);
}

static kvf_status remove_peer(kvf_agent *agent, const struct writer *payload)
{
    char name[KVF_MAX_NAME_BYTES + 1] = "";
    if (!payload->length || memchr(payload->data, 0, payload->length))
        return KVF_FAIL(KVF_ERR_INVALID, "that is not an agent's name");
    memcpy(name, payload->data, payload->length);
    kvf_status status = kvf_peer_remove(agent, name);
    return status == KVF_ERR_NOT_FOUND || status == KVF_ERR_CLOSED ? KVF_OK : status;
}

static kvf_status change_peers(const struct client *client)
{
    kvf_status status = check_trusted(client);
    if (status)
        return status;
    return frame_is(&client->head, "INVL", KVF_MAX_NAME_BYTES)
               ? remove_peer(client->server->agent, &client->buffer)
               : add_peer(client->server->agent, &client->buffer);
}

static bool is_credentials(const struct frame_head *head)
{
    return frame_is(head, "AUTH", sizeof(struct credentials));
}

static void run_command(struct client *client)
{
    if (frame_is(&client->head, "SEND", 0)) {
        answer_metadata(client);
    } else if (frame_is(&client->head, "SYNC", 0)) {
        answer_outcome(client);
    } else if (frame_is(&client->head, "HELO", 0)) {
        answer_challenge(client);
    } else if (is_credentials(&client->head)) {
        answer_proof(client);
    } else {
        set_outcome(client, change_peers(client));
        if (client->outcome[0])
            kvf_log(KVF_LOG_INFO, "the listener refused a request: %s", client->outcome + 1);
        empty_buffer(client);
    }
    client->head_bytes = 0;
    client->payload_bytes = 0;
    if (client->is_trusted)
        client->deadline = clock_ns() + PATIENCE_NS;
}

static bool is_request(const struct frame_head *head)
{
    return frame_is(head, "LOAD", KVF_MAX_METADATA_BYTES) || frame_is(head, "SEND", 0) ||
           frame_is(head, "INVL", KVF_MAX_NAME_BYTES) || frame_is(head, "SYNC", 0) ||
           frame_is(head, "HELO", 0) || is_credentials(head);
}

/* These two return what send() and recv() do. Memory is taken as bytes come, not as announced. */
static ssize_t read_some(struct client *client)
{
    ssize_t moved;
    if (client->head_bytes < sizeof client->head) {
        moved = recv(client->watch.fd, (char *)&client->head + client->head_bytes,
                     sizeof client->head - client->head_bytes, 0);
        if (moved <= 0)
            return moved;
        client->head_bytes += (size_t)moved;
        if (client->head_bytes < sizeof client->head)
            return moved;
        if (!is_request(&client->head)) {
            kvf_log(KVF_LOG_INFO, "the listener dropped a client that sent no valid request");
            return 0;
        }
    } else {
        char piece[64 * KIB];
        uint64_t missing = frame_payload_bytes(&client->head) - client->payload_bytes;
        moved = recv(client->watch.fd, piece, min_u64(missing, sizeof piece), 0);
        if (moved <= 0)
            return moved;
        client->payload_bytes += (size_t)moved;
        /* A stranger's is read only so that it gets to hear the refusal. */
        if (client->is_trusted || is_credentials(&client->head))
            write_raw(&client->buffer, piece, (size_t)moved);
    }
    if (!client->buffer.failed && client->payload_bytes == frame_payload_bytes(&client->head))
        run_command(client);
    return client->buffer.failed ? 0 : moved;
}

static ssize_t write_some(struct client *client)
{
    ssize_t moved = send(client->watch.fd, client->buffer.data + client->sent,
                         client->buffer.length - client->sent, MSG_NOSIGNAL);
    if (moved <= 0)
        return moved;
    client->sent += (size_t)moved;
    if (client->sent == client->buffer.length) {
        empty_buffer(client);
        client->answering = false;
    }
    return moved;
}

static bool serve_client(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct client *client = CONTAINER_OF(watch, struct client, watch);
    struct server *server = client->server;
    ssize_t moved = client->answering ? write_some(client) : read_some(client);
    if (moved < 0 && errno == EAGAIN)
        return false;
    if (moved <= 0 ||
        poller_watch(&server->poller, watch, client->answering ? EPOLLOUT : EPOLLIN)) {
        drop_client(server, client);
        return true;
    }
    if (client->is_trusted)
        client->deadline = extend_deadline(client->deadline, (size_t)moved, PATIENCE_NS);
    server->held += client->buffer.length - client->held;
    client->held = client->buffer.length;
    list_remove(&client->node);
    list_append(&server->clients, &client->node);
    while (server->held > MOST_HELD_BYTES)
        drop_quietest(server);
    return true;
}

static kvf_status watch_entrances(struct server *server, uint32_t events)
{
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < server->sockets.count; i++)
        status = poller_watch(&server->poller, &server->entrances[i].watch, events);
    return status;
}

static void pause_accepting(struct server *server)
{
    if (!server->warned)
        kvf_log(KVF_LOG_WARN, "the listener on port %d cannot accept: %s", server->sockets.port,
                errno_text(errno));
    server->warned = true;
    watch_entrances(server, 0);
    server->paused_until = clock_ns() + ACCEPT_PAUSE_NS;
}

static bool accept_client(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct server *server = CONTAINER_OF(watch, struct entrance, watch)->server;
    int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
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
    if (server->client_count == MOST_CLIENTS)
        drop_quietest(server);
    client->watch = (struct kvf_watch){.handle = serve_client, .fd = fd};
    client->server = server;
    client->is_trusted = !server->secret;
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
        server->paused_until = watch_entrances(server, EPOLLIN) ? now + ACCEPT_PAUSE_NS : NEVER;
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
    sockets_close(&server->sockets);
    while (server->client_count)
        drop_quietest(server);
    close_fd(&server->poller.fd);
    close_fd(&server->stop_fd);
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
    list_init(&server->clients);

    kvf_status status = sockets_open(&server->sockets, addresses, port);
    for (size_t i = 0; i < server->sockets.count; i++)
        server->entrances[i] =
            (struct entrance){{.handle = accept_client, .fd = server->sockets.fds[i]}, server};
    if (!status)
        status = poller_open(&server->poller);
    if (!status)
        status = event_open(&server->stop_fd);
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
    return server->sockets.port;
}

void server_stop(struct server *server)
{
    event_raise(server->stop_fd);
    pthread_join(server->thread, NULL);
    server_free(server);
}
