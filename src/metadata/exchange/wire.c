#include "metadata/exchange/wire.h"

#include "base/error.h"
#include "metadata/exchange/waiting.h"
#include "sys/poller.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>

kvf_status endpoint_set(struct endpoint *endpoint, const char *host, size_t length, int port)
{
    if (length > 2 && host[0] == '[' && host[length - 1] == ']') {
        host++;
        length -= 2;
    }
    if (length >= sizeof endpoint->host)
        return KVF_FAIL(KVF_ERR_LIMIT, "the host '%.40s...' has over %zu bytes", host,
                        sizeof endpoint->host - 1);
    for (size_t i = 0; i < length; i++) {
        if ((unsigned char)host[i] <= ' ' || strchr("/[]@", host[i]))
            return KVF_FAIL(KVF_ERR_INVALID, "'%.*s' is neither an IP address nor a host name",
                            (int)length, host);
    }
    *endpoint = (struct endpoint){.port = port};
    memcpy(endpoint->host, host, length);
    return KVF_OK;
}

kvf_status endpoint_resolve(const struct endpoint *endpoint, struct addrinfo **list_out)
{
    char port[16];
    snprintf(port, sizeof port, "%d", endpoint->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int error = getaddrinfo(endpoint->host, port, &hints, list_out);
    if (error)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "cannot resolve '%s': %s", endpoint->host,
                        error == EAI_SYSTEM ? errno_text(errno) : gai_strerror(error));
    return KVF_OK;
}

void wire_init(struct wire *wire, const char *kind, const struct endpoint *endpoint, int cancel_fd,
               uint64_t patience_ns)
{
    *wire = (struct wire){
        .endpoint = *endpoint, .fd = -1, .cancel_fd = cancel_fd, .patience_ns = patience_ns};
    bool ipv6 = strchr(endpoint->host, ':');
    snprintf(wire->title, sizeof wire->title, "the %s at %s%s%s:%d", kind, ipv6 ? "[" : "",
             endpoint->host, ipv6 ? "]" : "", endpoint->port);
}

void wire_close(struct wire *wire)
{
    close_fd(&wire->fd);
}

void wire_restart_clock(struct wire *wire)
{
    wire->deadline = clock_ns() + wire->patience_ns;
}

/* Returns zero or an errno value. */
static int await_socket(const struct wire *wire, short events, uint64_t deadline)
{
    struct pollfd fds[] = {{wire->fd, events, 0}, {wire->cancel_fd, POLLIN, 0}};
    if (!poll_until(fds, COUNT_OF(fds), deadline))
        return ETIMEDOUT;
    return fds[1].revents ? ECANCELED : 0;
}

static int connect_to(struct wire *wire, const struct addrinfo *address, uint64_t deadline)
{
    wire->fd = kvf_socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (wire->fd < 0)
        return errno;
    setsockopt(wire->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (connect(wire->fd, address->ai_addr, address->ai_addrlen) && errno != EINPROGRESS)
        return errno;
    int error = await_socket(wire, POLLOUT, deadline);
    if (!error)
        getsockopt(wire->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});

    /* Dialling a free local port often enough connects a socket to itself. */
    struct sockaddr_storage own = {0};
    if (!error && !getsockname(wire->fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) &&
        memcmp(&own, address->ai_addr, address->ai_addrlen) == 0)
        return ECONNREFUSED;
    return error;
}

static kvf_status status_of(int error)
{
    return error == ECANCELED ? KVF_ERR_CANCELED : KVF_ERR_DISCONNECTED;
}

/* Such as an IPv6 address on a machine that has none. It says nothing about the other side. */
static bool is_unusable_here(int error)
{
    return error == EAFNOSUPPORT || error == EADDRNOTAVAIL || error == ENETUNREACH;
}

kvf_status wire_connect(struct wire *wire)
{
    wire->refused = false;
    struct addrinfo *list;
    kvf_status status = endpoint_resolve(&wire->endpoint, &list);
    if (status)
        return status;
    uint64_t count = 0;
    for (const struct addrinfo *address = list; address; address = address->ai_next)
        count++;

    int error = EADDRNOTAVAIL;
    int doubt = 0; /* the error of an address where somebody may be listening */
    bool refused = false;
    for (const struct addrinfo *address = list; address && error; address = address->ai_next) {
        error = connect_to(wire, address, clock_ns() + wire->patience_ns / count);
        refused |= error == ECONNREFUSED;
        if (error && error != ECONNREFUSED && !is_unusable_here(error))
            doubt = error;
        if (error)
            wire_close(wire);
    }
    freeaddrinfo(list);
    wire_restart_clock(wire);
    if (!error)
        return KVF_OK;
    wire->refused = refused && !doubt;
    if (refused || doubt)
        error = doubt ? doubt : ECONNREFUSED;
    return KVF_FAIL(status_of(error), "cannot connect to %s: %s", wire->title, errno_text(error));
}

/* Takes the result of send() or recv(), and waits if the socket was not ready. */
static kvf_status settle(struct wire *wire, ssize_t moved, short events, size_t *done)
{
    if (moved > 0) {
        *done += (size_t)moved;
        wire->deadline = extend_deadline(wire->deadline, (size_t)moved, wire->patience_ns);
        return KVF_OK;
    }
    int error = moved ? errno : EPIPE;
    if (error == EAGAIN || error == EINTR)
        error = await_socket(wire, events, wire->deadline);
    if (!error)
        return KVF_OK;
    wire_close(wire);
    if (error == ETIMEDOUT)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s did not answer within %" PRIu64 " ms",
                        wire->title, wire->patience_ns / MILLISECOND);
    if (error == EPIPE || error == ECONNRESET)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s closed the connection", wire->title);
    return KVF_FAIL(status_of(error), "lost %s: %s", wire->title, errno_text(error));
}

kvf_status wire_send(struct wire *wire, const void *data, size_t length)
{
    kvf_status status = KVF_OK;
    for (size_t done = 0; !status && done < length;) {
        ssize_t moved = send(wire->fd, (const char *)data + done, length - done, MSG_NOSIGNAL);
        status = settle(wire, moved, POLLOUT, &done);
    }
    return status;
}

kvf_status wire_receive(struct wire *wire, void *data, size_t length)
{
    kvf_status status = KVF_OK;
    for (size_t done = 0; !status && done < length;)
        status = settle(wire, recv(wire->fd, (char *)data + done, length - done, 0), POLLIN, &done);
    return status;
}

kvf_status wire_append(struct wire *wire, uint64_t length, struct writer *writer)
{
    kvf_status status = KVF_OK;
    if (length > KVF_MAX_METADATA_BYTES)
        status = KVF_FAIL(KVF_ERR_MISMATCH, "%s announced %" PRIu64 " bytes, and the limit is %zu",
                          wire->title, length, KVF_MAX_METADATA_BYTES);
    while (!status && length) {
        char piece[16 * KIB];
        size_t bytes = min_u64(length, sizeof piece);
        status = wire_receive(wire, piece, bytes);
        if (!status)
            write_raw(writer, piece, bytes);
        if (writer->failed)
            status = FAIL_NO_MEMORY("metadata");
        length -= bytes;
    }
    if (status)
        wire_close(wire);
    return status;
}
