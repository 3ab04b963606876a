#include "metadata/exchange/client.h"

#include "base/error.h"
#include "metadata/exchange/frame.h"
#include "metadata/exchange/waiting.h"

#define BUSY_PAUSE_NS (50 * MILLISECOND)

static kvf_status send_frame(struct wire *wire, const char *command, struct kvf_bytes payload)
{
    struct frame_head head = frame_head(command, payload.length);
    kvf_status status = wire_send(wire, &head, sizeof head);
    return status ? status : wire_send(wire, payload.data, payload.length);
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

    char outcome[1 + ERROR_TEXT_BYTES] = "";
    if (frame_is(&head, "DONE", sizeof outcome - 1) && frame_payload_bytes(&head)) {
        status = wire_receive(wire, outcome, frame_payload_bytes(&head));
        int theirs = -(int)(unsigned char)outcome[0];
        if (status || (!theirs && !blob))
            return status;
        /* It is their agent that is closed, not ours. */
        return KVF_FAIL(theirs && theirs > KVF_ERR_CLOSED ? (kvf_status)theirs
                                                          : KVF_ERR_DISCONNECTED,
                        "%s refused: %s", wire->title, outcome + 1);
    }
    return KVF_FAIL(KVF_ERR_MISMATCH, "%s does not speak the metadata protocol", wire->title);
}

static kvf_status tell(struct wire *wire, const char *command, struct kvf_bytes payload)
{
    kvf_status status = wire_connect(wire);
    if (!status)
        status = send_frame(wire, command, payload);
    if (!status)
        status = send_frame(wire, "SYNC", (struct kvf_bytes){"", 0});
    if (!status)
        status = receive_answer(wire, NULL);
    wire_close(wire);
    return status;
}

kvf_status client_send(const struct endpoint *listener, struct kvf_bytes blob)
{
    struct wire wire;
    wire_init(&wire, "listener", listener, -1, PATIENCE_NS);
    uint64_t deadline = clock_ns() + PATIENCE_NS;
    kvf_status status;
    while ((status = tell(&wire, "LOAD", blob)) == KVF_ERR_BUSY && clock_ns() < deadline)
        poll_until(NULL, 0, clock_ns() + BUSY_PAUSE_NS);
    return status;
}

kvf_status client_fetch(const struct endpoint *listener, int cancel_fd, struct writer *blob)
{
    struct wire wire;
    wire_init(&wire, "listener", listener, cancel_fd, PATIENCE_NS);
    kvf_status status = wire_connect(&wire);
    if (!status)
        status = send_frame(&wire, "SEND", (struct kvf_bytes){"", 0});
    if (!status)
        status = receive_answer(&wire, blob);
    wire_close(&wire);
    return status;
}

/* Programs invalidate as they finish, often while the peer exits. A peer that is gone has nothing
 * left to forget, and the second attempt finds out whether that is why the first broke off. */
kvf_status client_invalidate(const struct endpoint *listener, const char *name)
{
    struct wire wire;
    wire_init(&wire, "listener", listener, -1, PATIENCE_NS);
    struct kvf_bytes payload = {name, strlen(name)};
    uint64_t timed_out_by = clock_ns() + PATIENCE_NS;
    kvf_status status = tell(&wire, "INVL", payload);
    if (status == KVF_ERR_DISCONNECTED && !wire.refused && clock_ns() < timed_out_by)
        status = tell(&wire, "INVL", payload);
    if (!wire.refused)
        return status;
    kvf_log(KVF_LOG_INFO, "there is nothing to invalidate: %s", kvf_last_error());
    return KVF_OK;
}
