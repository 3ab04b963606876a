#include "metadata/exchange/nvidia_peer.h"

#include "base/error.h"
#include "metadata/exchange/waiting.h"
#include "metadata/nvidia.h"

#define SILENCE_NS SECOND

/* SEND is the one request that NIXL answers, and with nothing if its agent has no backend yet. */
static bool answers_as_nvidia(struct tcp_client *probe, uint64_t deadline)
{
    struct frame_head head = frame_head("SEND", OUR_SEND.length);
    char opening[NVIDIA_MAGIC_BYTES];
    if (tcp_client_connect(probe))
        return false;
    probe->deadline = deadline;
    if (tcp_client_send(probe, &head, sizeof head) ||
        tcp_client_send(probe, OUR_SEND.data, OUR_SEND.length) ||
        tcp_client_receive(probe, &head, sizeof head) || !frame_is(&head, "LOAD", UINT64_MAX))
        return false;
    return !frame_payload_bytes(&head) || (!tcp_client_receive(probe, opening, sizeof opening) &&
                                           is_nvidia_blob(opening, sizeof opening));
}

kvf_status fail_nvidia_listener(const struct tcp_client *tcp)
{
    return KVF_FAIL(KVF_ERR_MISMATCH, "%s is NVIDIA's NIXL. " NVIDIA_CURE, tcp->title);
}

kvf_status rule_out_nvidia_listener(const struct tcp_client *tcp)
{
    struct pollfd fds[] = {{tcp->fd, POLLIN, 0}, {tcp->cancel_fd, POLLIN, 0}};
    if (poll_until(fds, COUNT_OF(fds), min_u64(clock_ns() + SILENCE_NS, tcp->deadline)))
        return KVF_OK;
    struct tcp_client probe;
    tcp_client_init(&probe, "listener", &tcp->address, tcp->cancel_fd, IO_TIMEOUT_NS - SILENCE_NS);
    bool is_nvidia = answers_as_nvidia(&probe, tcp->deadline);
    tcp_client_close(&probe);
    return is_nvidia ? fail_nvidia_listener(tcp) : KVF_OK;
}

bool warn_of_nvidia_client(const struct session *session)
{
    const struct frame_head *head = &session->head;
    const struct writer *payload = &session->io.buffer;
    if (!frame_is(head, "SEND", 0) && !frame_is(head, "INVL", UINT64_MAX) &&
        !(frame_is(head, "LOAD", UINT64_MAX) && is_nvidia_blob(payload->data, payload->length)))
        return false;
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char host[HOST_BYTES] = "an unknown address";
    if (getpeername(session->io.watch.fd, (struct sockaddr *)&address, &length) == 0)
        getnameinfo((struct sockaddr *)&address, length, host, sizeof host, NULL, 0,
                    NI_NUMERICHOST);
    kvf_log(KVF_LOG_WARN,
            "the listener on port %d was called by NVIDIA's NIXL or an older kvferry, from "
            "%s. " NVIDIA_CURE,
            session->io.service->port, host);
    return true;
}
