#include "metadata/exchange/session.h"

#include "metadata/peers.h"

#include <stdio.h>
#include <stdlib.h>

void session_empty_buffer(struct session *session)
{
    free(session->buffer.data);
    session->buffer = (struct writer){0};
}

static void set_outcome(struct session *session, kvf_status status)
{
    session->outcome[0] = (char)-status;
    snprintf(session->outcome + 1, sizeof session->outcome - 1, "%s",
             status ? kvf_last_error() : "");
}

static void answer(struct session *session, const char *command, const void *payload, size_t length)
{
    struct frame_head head = frame_head(command, length);
    write_raw(&session->buffer, &head, sizeof head);
    write_raw(&session->buffer, payload, length);
    session->answering = true;
}

static void answer_outcome(struct session *session)
{
    answer(session, "DONE", session->outcome, 1 + strlen(session->outcome + 1));
}

static kvf_status check_trusted(const struct session *session)
{
    if (session->is_trusted)
        return KVF_OK;
    if (session->secret)
        return KVF_FAIL(KVF_ERR_MISMATCH, "it has a KVFERRY_SECRET, and the client has none");
    return KVF_FAIL(KVF_ERR_MISMATCH, OWN_HOST_ONLY);
}

/* NIXL's agents listen before they have backends, and a client may be quicker than those. */
static kvf_status check_ready(kvf_agent *agent)
{
    if (!kvf_agent_backend(agent, 0))
        return KVF_FAIL(KVF_ERR_BUSY, "agent '%s' has no backend yet", kvf_agent_name(agent));
    return KVF_OK;
}

static void answer_failure(struct session *session, kvf_status status)
{
    set_outcome(session, status);
    answer_outcome(session);
}

static void answer_challenge(struct session *session)
{
    kvf_status status = session->secret
                            ? nonce_draw(&session->challenge)
                            : KVF_FAIL(KVF_ERR_MISMATCH, "it has no KVFERRY_SECRET%s",
                                       session->is_trusted ? "" : ", so " OWN_HOST_ONLY);
    session->is_dared = !status;
    if (status)
        answer_failure(session, status);
    else
        answer(session, "DARE", &session->challenge, sizeof session->challenge);
}

static kvf_status authenticate(struct session *session, struct token *proof_out)
{
    struct credentials theirs;
    if (!session->is_dared || session->buffer.length != sizeof theirs)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the proof of KVFERRY_SECRET is out of turn");
    session->is_dared = false;
    memcpy(&theirs, session->buffer.data, sizeof theirs);
    struct claim claim = {CLIENT_ROLE, session->challenge, theirs.nonce, {NULL, 0}};
    kvf_status status = secret_verify(session->secret, &claim, &theirs.proof);
    claim.role = LISTENER_ROLE;
    return status ? status : secret_prove(session->secret, &claim, proof_out);
}

static void answer_proof(struct session *session)
{
    struct token proof;
    kvf_status status = authenticate(session, &proof);
    session->is_trusted |= !status;
    session_empty_buffer(session);
    if (status)
        answer_failure(session, status);
    else
        answer(session, "AUTH", &proof, sizeof proof);
}

/* Returns false if it would have to wait. */
static bool answer_metadata(struct session *session, bool may_wait)
{
    void *blob;
    size_t length;
    kvf_status status = check_trusted(session);
    if (!status)
        status = check_ready(session->agent);
    if (!status)
        status = may_wait ? kvf_metadata_export(session->agent, NULL, &blob, &length)
                          : agent_export_at_once(session->agent, &blob, &length);
    if (status == KVF_IN_PROGRESS)
        return false;
    if (status) {
        answer_failure(session, status);
        return true;
    }
    answer(session, "LOAD", blob, length);
    kvf_free(blob);
    return true;
}

static kvf_status add_peer(kvf_agent *agent, struct kvf_bytes blob, bool may_wait)
{
    kvf_status status = check_ready(agent);
    if (status)
        return status;
    return may_wait ? kvf_peer_add(agent, blob.data, blob.length, NULL)
                    : agent_add_peer_at_once(agent, blob);
}

/* With `has_start`, the name follows the agent's start time, and a namesake stays. */
static kvf_status remove_peer(kvf_agent *agent, struct kvf_bytes payload, bool has_start)
{
    struct reader reader = {.data = payload.data, .left = payload.length};
    uint64_t started_ns = has_start ? read_u64(&reader) : 0;
    char name[KVF_MAX_NAME_BYTES + 1] = "";
    if (reader.failed || !reader.left || memchr(reader.data, 0, reader.left))
        return KVF_FAIL(KVF_ERR_INVALID, "that is not an agent's name");
    memcpy(name, reader.data, reader.left);
    kvf_status status =
        has_start ? agent_remove_started(agent, name, started_ns) : kvf_peer_remove(agent, name);
    return status == KVF_ERR_NOT_FOUND || status == KVF_ERR_CLOSED ? KVF_OK : status;
}

static bool is_farewell(const struct frame_head *head)
{
    return frame_is(head, "GONE", sizeof(uint64_t) + KVF_MAX_NAME_BYTES);
}

static kvf_status change_peers(const struct session *session, bool may_wait)
{
    kvf_status status = check_trusted(session);
    if (status)
        return status;
    struct kvf_bytes payload = {session->buffer.data, session->buffer.length};
    if (frame_is(&session->head, "LOAD", KVF_MAX_METADATA_BYTES))
        return add_peer(session->agent, payload, may_wait);
    /* Fencing a peer waits for its answer. */
    return may_wait ? remove_peer(session->agent, payload, is_farewell(&session->head))
                    : KVF_IN_PROGRESS;
}

static bool is_credentials(const struct frame_head *head)
{
    return frame_is(head, "AUTH", sizeof(struct credentials));
}

bool session_keeps_payload(const struct session *session)
{
    return session->is_trusted || is_credentials(&session->head);
}

static void end_change(struct session *session, kvf_status status)
{
    set_outcome(session, status);
    if (status)
        kvf_log(KVF_LOG_INFO, "the listener refused a request: %s", session->outcome + 1);
    session_empty_buffer(session);
}

void session_refuse_busy(struct session *session)
{
    kvf_status status = KVF_FAIL(KVF_ERR_BUSY, "it has no thread to spare for the request");
    if (frame_is(&session->head, "SEND", 0))
        answer_failure(session, status);
    else
        end_change(session, status);
}

bool session_serve(struct session *session, bool may_wait)
{
    if (frame_is(&session->head, "SEND", 0))
        return answer_metadata(session, may_wait);
    if (frame_is(&session->head, "SYNC", 0)) {
        answer_outcome(session);
    } else if (frame_is(&session->head, "HELO", 0)) {
        answer_challenge(session);
    } else if (is_credentials(&session->head)) {
        answer_proof(session);
    } else {
        kvf_status status = change_peers(session, may_wait);
        if (status == KVF_IN_PROGRESS)
            return false;
        end_change(session, status);
    }
    return true;
}

bool session_has_request(const struct session *session)
{
    const struct frame_head *head = &session->head;
    return frame_is(head, "LOAD", KVF_MAX_METADATA_BYTES) || frame_is(head, "SEND", 0) ||
           frame_is(head, "INVL", KVF_MAX_NAME_BYTES) || frame_is(head, "SYNC", 0) ||
           frame_is(head, "HELO", 0) || is_credentials(head) || is_farewell(head);
}
