#include "metadata/exchange/client.h"

#include "base/error.h"
#include "metadata/exchange/frame.h"
#include "metadata/exchange/nvidia_peer.h"
#include "metadata/exchange/waiting.h"
#include "metadata/peers.h"

#define MAX_BACKOFF_NS (50 * MILLISECOND)
#define NO_PAYLOAD ((struct kvf_bytes){"", 0})

static kvf_status send_frame(struct tcp_client *tcp, const char *command, struct kvf_bytes payload)
{
    struct frame_head head = frame_head(command, payload.length);
    kvf_status status = tcp_client_send(tcp, &head, sizeof head);
    return status ? status : tcp_client_send(tcp, payload.data, payload.length);
}

/* Receives a DONE. Unless `is_due`, another answer was expected, and even success is a failure. */
static kvf_status receive_outcome(struct tcp_client *tcp, const struct frame_head *head,
                                  bool is_due)
{
    char outcome[1 + ERROR_TEXT_BYTES] = "";
    if (!frame_is(head, "DONE", sizeof outcome - 1) || !frame_payload_bytes(head))
        return KVF_FAIL(KVF_ERR_MISMATCH, "%s does not speak the metadata protocol", tcp->title);
    kvf_status status = tcp_client_receive(tcp, outcome, frame_payload_bytes(head));
    int theirs = -(int)(unsigned char)outcome[0];
    if (status || (!theirs && is_due))
        return status;
    /* KVF_ERR_CLOSED would wrongly tell the caller that our own agent is closed. */
    bool is_kept = theirs && theirs >= KVF_ERR_NAME_TAKEN && theirs != KVF_ERR_CLOSED;
    return KVF_FAIL(is_kept ? (kvf_status)theirs : KVF_ERR_DISCONNECTED, "%s refused: %s",
                    tcp->title, outcome + 1);
}

/* `blob` is NULL when the answer should be a bare confirmation. */
static kvf_status receive_answer(struct tcp_client *tcp, struct writer *blob)
{
    struct frame_head head;
    kvf_status status = tcp_client_receive(tcp, &head, sizeof head);
    if (status)
        return status;
    if (blob && frame_is(&head, "LOAD", 0)) /* from its agent that has no backend */
        return fail_nvidia_listener(tcp);
    if (blob && frame_is(&head, "LOAD", KVF_MAX_METADATA_BYTES))
        return tcp_client_append(tcp, frame_payload_bytes(&head), blob);
    return receive_outcome(tcp, &head, !blob);
}

static kvf_status receive_token(struct tcp_client *tcp, const char *command, struct token *token)
{
    struct frame_head head;
    kvf_status status = tcp_client_receive(tcp, &head, sizeof head);
    if (status)
        return status;
    if (frame_is(&head, command, sizeof *token) && frame_payload_bytes(&head) == sizeof *token)
        return tcp_client_receive(tcp, token, sizeof *token);
    return receive_outcome(tcp, &head, false);
}

static kvf_status authenticate(struct tcp_client *tcp, const char *secret)
{
    struct claim claim = {.role = CLIENT_ROLE};
    kvf_status status = send_frame(tcp, "HELO", NO_PAYLOAD);
    if (!status)
        status = rule_out_nvidia_listener(tcp);
    if (!status)
        status = receive_token(tcp, "DARE", &claim.challenge);
    if (!status)
        status = nonce_draw(&claim.response);
    struct credentials ours = {.nonce = claim.response};
    if (!status)
        status = secret_prove(secret, &claim, &ours.proof);
    if (!status)
        status = send_frame(tcp, "AUTH", (struct kvf_bytes){&ours, sizeof ours});
    struct token proof;
    if (!status)
        status = receive_token(tcp, "AUTH", &proof);
    if (status)
        return status;
    claim.role = LISTENER_ROLE;
    status = secret_verify(secret, &claim, &proof);
    return status ? KVF_FAIL(status, "cannot trust %s: %s", tcp->title, kvf_last_error()) : KVF_OK;
}

/* Makes one request on a new connection. Without `blob` for the answer, asks for a confirmation. */
static kvf_status request(struct tcp_client *tcp, const char *secret, const char *command,
                          struct kvf_bytes payload, struct writer *blob)
{
    kvf_status status = tcp_client_connect(tcp);
    if (!status && secret)
        status = authenticate(tcp, secret);
    if (!status)
        status = send_frame(tcp, command, payload);
    if (!status && !blob)
        status = send_frame(tcp, "SYNC", NO_PAYLOAD);
    if (!status && !blob)
        status = rule_out_nvidia_listener(tcp);
    if (!status)
        status = receive_answer(tcp, blob);
    tcp_client_close(tcp);
    return status;
}

/* Repeats a request while the listener is busy. */
static kvf_status tell(struct tcp_client *tcp, const char *secret, const char *command,
                       struct kvf_bytes payload)
{
    uint64_t deadline = clock_ns() + IO_TIMEOUT_NS;
    for (unsigned attempts = 0;; attempts++) {
        kvf_status status = request(tcp, secret, command, payload, NULL);
        if (status != KVF_ERR_BUSY || clock_ns() >= deadline)
            return status;
        poll_until(NULL, 0, clock_ns() + backoff_ns(MIN_BACKOFF_NS, MAX_BACKOFF_NS, attempts));
    }
}

kvf_status client_send(const struct host_port *listener, const char *secret, struct kvf_bytes blob)
{
    struct tcp_client tcp;
    tcp_client_init(&tcp, "listener", listener, -1, IO_TIMEOUT_NS);
    return tell(&tcp, secret, "LOAD", blob);
}

kvf_status client_fetch(const struct host_port *listener, const char *secret, int cancel_fd,
                        uint64_t timeout_ns, struct writer *blob)
{
    struct tcp_client tcp;
    tcp_client_init(&tcp, "listener", listener, cancel_fd, timeout_ns);
    return request(&tcp, secret, "SEND", OUR_SEND, blob);
}

/* Programs invalidate as they finish, often while the peer exits. A peer that is gone has nothing
 * left to forget, and the second attempt finds out whether that is why the first broke off. */
kvf_status client_invalidate(const struct host_port *listener, const char *secret,
                             const kvf_agent *agent)
{
    struct tcp_client tcp;
    tcp_client_init(&tcp, "listener", listener, -1, IO_TIMEOUT_NS);
    const char *name = kvf_agent_name(agent);
    char who[sizeof(uint64_t) + KVF_MAX_NAME_BYTES + 1];
    store_u64(who, agent_started_ns(agent));
    memcpy(who + sizeof(uint64_t), name, strlen(name) + 1);
    struct kvf_bytes payload = {who, sizeof(uint64_t) + strlen(name)};
    uint64_t timed_out_by = clock_ns() + IO_TIMEOUT_NS;
    kvf_status status = tell(&tcp, secret, "GONE", payload);
    if (status == KVF_ERR_DISCONNECTED && !tcp.refused && clock_ns() < timed_out_by)
        status = tell(&tcp, secret, "GONE", payload);
    if (!tcp.refused)
        return status;
    kvf_log(KVF_LOG_INFO, "there is nothing to invalidate: %s", kvf_last_error());
    return KVF_OK;
}
