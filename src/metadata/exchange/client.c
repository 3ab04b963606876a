#include "metadata/exchange/client.h"

#include "base/error.h"
#include "metadata/exchange/frame.h"
#include "metadata/exchange/waiting.h"
#include "metadata/peers.h"

#define BUSY_PAUSE_NS (50 * MILLISECOND)

static kvf_status send_frame(struct wire *wire, const char *command, struct kvf_bytes payload)
{
    struct frame_head head = frame_head(command, payload.length);
    kvf_status status = wire_send(wire, &head, sizeof head);
    return status ? status : wire_send(wire, payload.data, payload.length);
}

/* Takes a DONE. Where another answer was due, even one that reports no error is a failure. */
static kvf_status receive_outcome(struct wire *wire, const struct frame_head *head, bool is_due)
{
    char outcome[1 + ERROR_TEXT_BYTES] = "";
    if (!frame_is(head, "DONE", sizeof outcome - 1) || !frame_payload_bytes(head))
        return KVF_FAIL(KVF_ERR_MISMATCH, "%s does not speak the metadata protocol", wire->title);
    kvf_status status = wire_receive(wire, outcome, frame_payload_bytes(head));
    int theirs = -(int)(unsigned char)outcome[0];
    if (status || (!theirs && is_due))
        return status;
    /* It is their agent that is closed, not ours. */
    bool is_kept = theirs && theirs >= KVF_ERR_NAME_TAKEN && theirs != KVF_ERR_CLOSED;
    return KVF_FAIL(is_kept ? (kvf_status)theirs : KVF_ERR_DISCONNECTED, "%s refused: %s",
                    wire->title, outcome + 1);
}

/* `blob` is NULL when the answer should be a bare confirmation. */
static kvf_status receive_answer(struct wire *wire, struct writer *blob)
{
    struct frame_head head;
    kvf_status status = wire_receive(wire, &head, sizeof head);
    if (status)
        return status;
    if (blob && frame_is(&head, "LOAD", KVF_MAX_METADATA_BYTES))
        return wire_append(wire, frame_payload_bytes(&head), blob);
    return receive_outcome(wire, &head, !blob);
}

static kvf_status receive_token(struct wire *wire, const char *command, struct token *token)
{
    struct frame_head head;
    kvf_status status = wire_receive(wire, &head, sizeof head);
    if (status)
        return status;
    if (frame_is(&head, command, sizeof *token) && frame_payload_bytes(&head) == sizeof *token)
        return wire_receive(wire, token, sizeof *token);
    return receive_outcome(wire, &head, false);
}

static kvf_status ask_for_challenge(struct wire *wire, struct token *challenge)
{
    kvf_status status = send_frame(wire, "HELO", (struct kvf_bytes){"", 0});
    return status ? status : receive_token(wire, "DARE", challenge);
}

static kvf_status authenticate(struct wire *wire, const char *secret)
{
    struct claim claim = {.role = CLIENT_ROLE};
    kvf_status status = ask_for_challenge(wire, &claim.challenge);
    if (!status)
        status = nonce_draw(&claim.response);
    struct credentials ours = {.nonce = claim.response};
    if (!status)
        status = secret_prove(secret, &claim, &ours.proof);
    if (!status)
        status = send_frame(wire, "AUTH", (struct kvf_bytes){&ours, sizeof ours});
    struct token proof;
    if (!status)
        status = receive_token(wire, "AUTH", &proof);
    if (status)
        return status;
    claim.role = LISTENER_ROLE;
    status = secret_verify(secret, &claim, &proof);
    return status ? KVF_FAIL(status, "cannot trust %s: %s", wire->title, kvf_last_error()) : KVF_OK;
}

static kvf_status open_session(struct wire *wire, const char *secret)
{
    kvf_status status = wire_connect(wire);
    return status || !secret ? status : authenticate(wire, secret);
}

static kvf_status tell_once(struct wire *wire, const char *secret, const char *command,
                            struct kvf_bytes payload)
{
    kvf_status status = open_session(wire, secret);
    if (!status)
        status = send_frame(wire, command, payload);
    if (!status)
        status = send_frame(wire, "SYNC", (struct kvf_bytes){"", 0});
    if (!status)
        status = receive_answer(wire, NULL);
    wire_close(wire);
    return status;
}

static kvf_status tell(struct wire *wire, const char *secret, const char *command,
                       struct kvf_bytes payload)
{
    uint64_t deadline = clock_ns() + PATIENCE_NS;
    kvf_status status;
    while ((status = tell_once(wire, secret, command, payload)) == KVF_ERR_BUSY &&
           clock_ns() < deadline)
        poll_until(NULL, 0, clock_ns() + BUSY_PAUSE_NS);
    return status;
}

kvf_status client_send(const struct endpoint *listener, const char *secret, struct kvf_bytes blob)
{
    struct wire wire;
    wire_init(&wire, "listener", listener, -1, PATIENCE_NS);
    return tell(&wire, secret, "LOAD", blob);
}

kvf_status client_fetch(const struct endpoint *listener, const char *secret, int cancel_fd,
                        struct writer *blob)
{
    struct wire wire;
    wire_init(&wire, "listener", listener, cancel_fd, PATIENCE_NS);
    kvf_status status = open_session(&wire, secret);
    if (!status)
        status = send_frame(&wire, "SEND", (struct kvf_bytes){"", 0});
    if (!status)
        status = receive_answer(&wire, blob);
    wire_close(&wire);
    return status;
}

/* Programs invalidate as they finish, often while the peer exits. A peer that is gone has nothing
 * left to forget, and the second attempt finds out whether that is why the first broke off. */
kvf_status client_invalidate(const struct endpoint *listener, const char *secret,
                             const kvf_agent *agent)
{
    struct wire wire;
    wire_init(&wire, "listener", listener, -1, PATIENCE_NS);
    const char *name = kvf_agent_name(agent);
    char who[sizeof(uint64_t) + KVF_MAX_NAME_BYTES + 1];
    store_u64(who, agent_started_ns(agent));
    memcpy(who + sizeof(uint64_t), name, strlen(name) + 1);
    struct kvf_bytes payload = {who, sizeof(uint64_t) + strlen(name)};
    uint64_t timed_out_by = clock_ns() + PATIENCE_NS;
    kvf_status status = tell(&wire, secret, "GONE", payload);
    if (status == KVF_ERR_DISCONNECTED && !wire.refused && clock_ns() < timed_out_by)
        status = tell(&wire, secret, "GONE", payload);
    if (!wire.refused)
        return status;
    kvf_log(KVF_LOG_INFO, "there is nothing to invalidate: %s", kvf_last_error());
    return KVF_OK;
}
