#include "metadata/exchange/session.h"

#include "metadata/peers.h"

#include <stdio.h>

struct command {
    const char *name;
    uint64_t max_payload_bytes;
    bool needs_trust;
    bool is_silent; /* has no response; a later SYNC reports how it went */
    /* KVF_IN_PROGRESS: it would have to wait, and has done nothing. */
    kvf_status (*run)(struct session *session, bool may_wait);
};

/* Replaces the request in the buffer. */
static kvf_status respond(struct session *session, const char *command, const void *payload,
                          size_t length)
{
    struct frame_head head = frame_head(command, length);
    writer_reset(&session->io.buffer);
    write_raw(&session->io.buffer, &head, sizeof head);
    write_raw(&session->io.buffer, payload, length);
    session->io.is_responding = true;
    return KVF_OK;
}

static kvf_status send_outcome(struct session *session, bool may_wait)
{
    (void)may_wait;
    return respond(session, "DONE", session->outcome, 1 + strlen(session->outcome + 1));
}

static kvf_status send_challenge(struct session *session, bool may_wait)
{
    (void)may_wait;
    kvf_status status = session->secret
                            ? nonce_draw(&session->challenge)
                            : KVF_FAIL(KVF_ERR_MISMATCH, "it has no KVFERRY_SECRET%s",
                                       session->is_trusted ? "" : ", so " OWN_HOST_ONLY);
    session->is_challenged = !status;
    return status ? status
                  : respond(session, "DARE", &session->challenge, sizeof session->challenge);
}

static kvf_status authenticate(struct session *session, bool may_wait)
{
    (void)may_wait;
    struct credentials theirs;
    if (!session->is_challenged || session->io.buffer.length != sizeof theirs)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the proof of KVFERRY_SECRET is out of turn");
    session->is_challenged = false;
    memcpy(&theirs, session->io.buffer.data, sizeof theirs);
    struct claim claim = {CLIENT_ROLE, session->challenge, theirs.nonce, {NULL, 0}};
    kvf_status status = secret_verify(session->secret, &claim, &theirs.proof);
    claim.role = LISTENER_ROLE;
    struct token proof;
    if (!status)
        status = secret_prove(session->secret, &claim, &proof);
    session->is_trusted |= !status;
    return status ? status : respond(session, "AUTH", &proof, sizeof proof);
}

/* NIXL's agents listen before they have backends, and a client may connect in between. */
static kvf_status check_ready(kvf_agent *agent)
{
    if (!kvf_agent_backend(agent, 0))
        return KVF_FAIL(KVF_ERR_BUSY, "agent '%s' has no backend yet", kvf_agent_name(agent));
    return KVF_OK;
}

static kvf_status send_metadata(struct session *session, bool may_wait)
{
    void *blob;
    size_t length;
    kvf_status status = check_ready(session->agent);
    if (!status)
        status = may_wait ? kvf_metadata_export(session->agent, NULL, &blob, &length)
                          : agent_export_at_once(session->agent, &blob, &length);
    if (status)
        return status;
    respond(session, "LOAD", blob, length);
    kvf_free(blob);
    return KVF_OK;
}

static kvf_status add_peer(struct session *session, bool may_wait)
{
    struct kvf_bytes blob = {session->io.buffer.data, session->io.buffer.length};
    kvf_status status = check_ready(session->agent);
    if (status)
        return status;
    return may_wait ? kvf_peer_add(session->agent, blob.data, blob.length, NULL)
                    : agent_add_peer_at_once(session->agent, blob);
}

/* In a GONE the name follows the agent's start time, so that a namesake stays. */
static kvf_status remove_peer(struct session *session, bool may_wait)
{
    if (!may_wait)
        return KVF_IN_PROGRESS; /* fencing a peer waits for its answer */
    bool has_start = frame_is(&session->head, "GONE", UINT64_MAX);
    struct reader reader = {.data = session->io.buffer.data, .left = session->io.buffer.length};
    uint64_t started_ns = has_start ? read_u64(&reader) : 0;
    char name[KVF_MAX_NAME_BYTES + 1] = "";
    if (reader.failed || !reader.left || memchr(reader.data, 0, reader.left))
        return KVF_FAIL(KVF_ERR_INVALID, "that is not an agent's name");
    memcpy(name, reader.data, reader.left);
    kvf_status status = has_start ? agent_remove_started(session->agent, name, started_ns)
                                  : kvf_peer_remove(session->agent, name);
    return status == KVF_ERR_NOT_FOUND || status == KVF_ERR_CLOSED ? KVF_OK : status;
}

static const struct command commands[] = {
    {"HELO", 0, .run = send_challenge},
    {"AUTH", sizeof(struct credentials), .run = authenticate},
    {"SYNC", 0, .run = send_outcome},
    {"SEND", sizeof OUR_SEND_TEXT - 1, .needs_trust = true, .run = send_metadata},
    {"LOAD", KVF_MAX_METADATA_BYTES, .needs_trust = true, .is_silent = true, .run = add_peer},
    {"INVL", KVF_MAX_NAME_BYTES, .needs_trust = true, .is_silent = true, .run = remove_peer},
    {"GONE", 8 + KVF_MAX_NAME_BYTES, .needs_trust = true, .is_silent = true, .run = remove_peer},
};

bool session_parse_head(struct session *session)
{
    session->command = NULL;
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (frame_is(&session->head, commands[i].name, commands[i].max_payload_bytes))
            session->command = &commands[i];
    }
    return session->command;
}

bool session_keeps_payload(const struct session *session)
{
    return session->is_trusted || !session->command->needs_trust;
}

void session_finish(struct session *session, kvf_status status)
{
    if (session->io.is_responding)
        return;
    session->outcome[0] = (char)-status;
    snprintf(session->outcome + 1, sizeof session->outcome - 1, "%s",
             status ? kvf_last_error() : "");
    writer_reset(&session->io.buffer);
    if (!session->command->is_silent)
        send_outcome(session, false);
    else if (status)
        kvf_log(KVF_LOG_INFO, "the listener refused a request: %s", session->outcome + 1);
}

bool session_serve(struct session *session, bool may_wait)
{
    kvf_status status;
    if (session->is_trusted || !session->command->needs_trust)
        status = session->command->run(session, may_wait);
    else if (session->secret)
        status = KVF_FAIL(KVF_ERR_MISMATCH, "it has a KVFERRY_SECRET, and the client has none");
    else
        status = KVF_FAIL(KVF_ERR_MISMATCH, OWN_HOST_ONLY);
    if (status != KVF_IN_PROGRESS)
        session_finish(session, status);
    return status != KVF_IN_PROGRESS;
}
