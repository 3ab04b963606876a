#include "metadata/exchange/tcp_client.h"

#include "base/error.h"
#include "metadata/exchange/waiting.h"
#include "sys/address.h"
#include "sys/poller.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>

kvf_status host_port_set(struct host_port *address, const char *host, size_t length, int port)
{
    if (length > 2 && host[0] == '[' && host[length - 1] == ']') {
        host++;
        length -= 2;
    }
    if (length >= sizeof address->host)
        return KVF_FAIL(KVF_ERR_LIMIT, "the host '%.40s...' has over %zu bytes", host,
                        sizeof address->host - 1);
    for (size_t i = 0; i < length; i++) {
        if ((unsigned char)host[i] <= ' ' || strchr("/[]@", host[i]))
            return KVF_FAIL(KVF_ERR_INVALID, "'%.*s' is neither an IP address nor a host name",
                            (int)length, host);
    }
    *address = (struct host_port){.port = port};
    memcpy(address->host, host, length);
    return KVF_OK;
}

kvf_status host_port_resolve(const struct host_port *address, struct addrinfo **list_out)
{
    char port[16];
    snprintf(port, sizeof port, "%d", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int error = getaddrinfo(address->host, port, &hints, list_out);
    if (error)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "cannot resolve '%s': %s", address->host,
                        error == EAI_SYSTEM ? errno_text(errno) : gai_strerror(error));
    return KVF_OK;
}

void tcp_client_init(struct tcp_client *tcp, const char *kind, const struct host_port *address,
                     int cancel_fd, uint64_t timeout_ns)
{
    *tcp = (struct tcp_client){
        .address = *address, .fd = -1, .cancel_fd = cancel_fd, .timeout_ns = timeout_ns};
    bool ipv6 = strchr(address->host, ':');
    snprintf(tcp->title, sizeof tcp->title, "the %s at %s%s%s:%d", kind, ipv6 ? "[" : "",
             address->host, ipv6 ? "]" : "", address->port);
}

void tcp_client_close(struct tcp_client *tcp)
{
    close_fd(&tcp->fd);
}

void tcp_client_restart_clock(struct tcp_client *tcp)
{
    tcp->deadline = clock_ns() + tcp->timeout_ns;
}

/* Returns zero or an errno value. */
static int await_socket(const struct tcp_client *tcp, short events, uint64_t deadline)
{
    struct pollfd fds[] = {{tcp->fd, events, 0}, {tcp->cancel_fd, POLLIN, 0}};
    if (!poll_until(fds, COUNT_OF(fds), deadline))
        return ETIMEDOUT;
    return fds[1].revents ? ECANCELED : 0;
}

static int connect_to(struct tcp_client *tcp, const struct addrinfo *target, uint64_t deadline)
{
    tcp->fd = kvf_socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (tcp->fd < 0)
        return errno;
    setsockopt(tcp->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (connect(tcp->fd, target->ai_addr, target->ai_addrlen) && errno != EINPROGRESS)
        return errno;
    int error = await_socket(tcp, POLLOUT, deadline);
    if (!error)
        getsockopt(tcp->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});

    /* Connecting to a free local port often enough connects a socket to itself. */
    struct sockaddr_storage own = {0};
    if (!error && !getsockname(tcp->fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) &&
        memcmp(&own, target->ai_addr, target->ai_addrlen) == 0)
        return ECONNREFUSED;
    return error;
}

static kvf_status status_of(int error)
{
    return error == ECANCELED ? KVF_ERR_CANCELED : KVF_ERR_DISCONNECTED;
}

/* Whether the error is local, as for IPv6 on a machine without it, and says nothing of the server.
 */
static bool is_unusable_here(int error)
{
    return error == EAFNOSUPPORT || error == EADDRNOTAVAIL || error == ENETUNREACH;
}

kvf_status tcp_client_connect(struct tcp_client *tcp)
{
    tcp->refused = false;
    struct addrinfo *list;
    kvf_status status = host_port_resolve(&tcp->address, &list);
    if (status)
        return status;
    uint64_t count = 0;
    for (const struct addrinfo *target = list; target; target = target->ai_next)
        count++;

    int error = EADDRNOTAVAIL;
    int doubt = 0; /* the error of an address where somebody may be listening */
    bool refused = false;
    struct address_record tried = {0};
    for (const struct addrinfo *target = list; target && error; target = target->ai_next) {
        error = connect_to(tcp, target, clock_ns() + tcp->timeout_ns / count);
        if (tried.count < MAX_ADDRESSES)
            memcpy(&tried.addresses[tried.count++], target->ai_addr,
                   min_u64(target->ai_addrlen, sizeof *tried.addresses));
        refused |= error == ECONNREFUSED;
        if (error && error != ECONNREFUSED && !is_unusable_here(error))
            doubt = error;
        if (error)
            tcp_client_close(tcp);
    }
    freeaddrinfo(list);
    tcp_client_restart_clock(tcp);
    if (!error)
        return KVF_OK;
    tcp->refused = refused && !doubt;
    if (refused || doubt)
        error = doubt ? doubt : ECONNREFUSED;
    char text[ERROR_TEXT_BYTES / 2];
    bool is_named = strstr(tcp->title, address_record_text(&tried, text, sizeof text));
    return KVF_FAIL(status_of(error), "cannot connect to %s: %s%s%s", tcp->title, errno_text(error),
                    is_named ? "" : "; tried ", is_named ? "" : text);
}

/* Takes the result of send() or recv(), and waits if the socket was not ready. */
static kvf_status settle(struct tcp_client *tcp, ssize_t moved, short events, size_t *done)
{
    if (moved > 0) {
        *done += (size_t)moved;
        tcp->deadline = extend_deadline(tcp->deadline, (size_t)moved, tcp->timeout_ns);
        return KVF_OK;
    }
    int error = moved ? errno : EPIPE;
    if (error == EAGAIN || error == EINTR)
        error = await_socket(tcp, events, tcp->deadline);
    if (!error)
        return KVF_OK;
    tcp_client_close(tcp);
    if (error == ETIMEDOUT)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s did not answer within %" PRIu64 " ms", tcp->title,
                        tcp->timeout_ns / MILLISECOND);
    if (error == EPIPE || error == ECONNRESET)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s closed the connection", tcp->title);
    return KVF_FAIL(status_of(error), "lost %s: %s", tcp->title, errno_text(error));
}

kvf_status tcp_client_send(struct tcp_client *tcp, const void *data, size_t length)
{
    kvf_status status = KVF_OK;
    for (size_t done = 0; !status && done < length;) {
        ssize_t moved = send(tcp->fd, (const char *)data + done, length - done, MSG_NOSIGNAL);
        status = settle(tcp, moved, POLLOUT, &done);
    }
    return status;
}

kvf_status tcp_client_receive(struct tcp_client *tcp, void *data, size_t length)
{
    kvf_status status = KVF_OK;
    for (size_t done = 0; !status && done < length;)
        status = settle(tcp, recv(tcp->fd, (char *)data + done, length - done, 0), POLLIN, &done);
    return status;
}

kvf_status tcp_client_append(struct tcp_client *tcp, uint64_t length, struct writer *writer)
{
    kvf_status status = KVF_OK;
    if (length > KVF_MAX_METADATA_BYTES)
        status = KVF_FAIL(KVF_ERR_MISMATCH, "%s announced %" PRIu64 " bytes, and the limit is %zu",
                          tcp->title, length, KVF_MAX_METADATA_BYTES);
    while (!status && length) {
        char piece[16 * KIB];
        size_t bytes = min_u64(length, sizeof piece);
        status = tcp_client_receive(tcp, piece, bytes);
        if (!status)
            write_raw(writer, piece, bytes);
        if (writer->failed)
            status = FAIL_NO_MEMORY("metadata");
        length -= bytes;
    }
    if (status)
        tcp_client_close(tcp);
    return status;
}
