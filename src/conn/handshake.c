/* Both sides of a connection's handshake.
 *
 * HELLO names the target's instance, which only its metadata tells. A target with a secret sends
 * CHALLENGE before WELCOME. The initiator proves itself first, so that an unauthenticated peer gets
 * nothing to test guesses against. */
#include "conn/internal.h"

#include "conn/metrics.h"

#include <stdlib.h>

static struct header header_with_token(enum message_kind kind, const struct token *token)
{
    return (struct header){.kind = kind,
                           .tag = load_u64(token->bytes),
                           .epoch = load_u64(token->bytes + 8),
                           .value = load_u64(token->bytes + 16)};
}

static struct token token_of(const struct header *header)
{
    struct token token;
    store_u64(token.bytes, header->tag);
    store_u64(token.bytes + 8, header->epoch);
    store_u64(token.bytes + 16, header->value);
    return token;
}

/* `subject` holds the claim's bytes. */
struct conn_claim {
    struct claim claim;
    char subject[3 * sizeof(uint64_t) + KVF_MAX_NAME_BYTES];
};

/* A proof covers both agents and the prover's capabilities, so that nobody between can remove one.
 */
static const struct claim *claim_of(const struct conn *conn, bool by_target,
                                    struct conn_claim *room)
{
    const struct agent_state *agent = conn->agent;
    const char *name = conn->inbound ? conn->in.name : agent->name;
    store_u64(room->subject, conn->inbound ? agent->instance : conn->out.peer->instance);
    store_u64(room->subject + 8, conn->inbound ? conn->in.hello.tag : agent->alias);
    store_u64(room->subject + 16, by_target ? conn->capabilities : conn->handshake.offered);
    char *end = room->subject + 24;
    keep_bytes(&end, (struct kvf_bytes){name, strlen(name)});
    room->claim = (struct claim){by_target ? "kvferry target" : "kvferry initiator",
                                 conn->handshake.challenge,
                                 conn->handshake.response,
                                 {room->subject, (size_t)(end - room->subject)}};
    return &room->claim;
}

static kvf_status prove(const struct conn *conn, struct token *proof_out)
{
    struct conn_claim room;
    return secret_prove(conn->agent->secret, claim_of(conn, conn->inbound, &room), proof_out);
}

static kvf_status verify(const struct conn *conn, struct token proof)
{
    struct conn_claim room;
    return secret_verify(conn->agent->secret, claim_of(conn, !conn->inbound, &room), &proof);
}

static kvf_status fail_version(const char *whose, unsigned version)
{
    return KVF_FAIL(KVF_ERR_MISMATCH,
                    "%s wire version %u is too %s for version %d; run one release of kvferry on "
                    "both sides",
                    whose, version, version < WIRE_VERSION ? "old" : "new", WIRE_VERSION);
}

static uint64_t our_capabilities(const struct agent_state *agent)
{
    uint64_t capabilities = 0;
    for (const struct proto_ops *const *row = agent->protocols; *row; row++)
        capabilities |= (*row)->capability;
    for (const struct filter_ops *const *row = agent->filters; *row; row++)
        capabilities |= (*row)->capability;
    return capabilities;
}

/* Opens the protocols that both sides have. */
static kvf_status establish(struct conn *conn)
{
    for (const struct proto_ops *const *row = conn->agent->protocols; *row; row++) {
        assert(conn->proto_count < MAX_PROTOCOLS);
        struct conn_proto *proto = &conn->protos[conn->proto_count++];
        const struct proto_ops *ops = *row;
        sched_init(&proto->sched);
        if ((ops->capability & ~conn->capabilities) || (ops->suits && !ops->suits(conn)))
            continue;
        proto->state = ops->conn_state_bytes ? calloc(1, ops->conn_state_bytes) : NULL;
        if (ops->conn_state_bytes && !proto->state)
            return FAIL_NO_MEMORY("a connection");
        kvf_status status = ops->open ? ops->open(conn, proto->state) : KVF_OK;
        if (status)
            return status;
        proto->ops = ops;
        conn->polled_rows |= ops->poll ? 1U << (conn->proto_count - 1) : 0;
    }
    conn_set_state(conn, CONN_ESTABLISHED);
    return KVF_OK;
}

/* ---- The initiator ---- */

/* A request that another connection hands back joins the end of the list, with its protocol. */
static void select_waiting_requests(struct conn *conn)
{
    LIST_FOR_EACH (node, &conn->out.requests) {
        struct request *request = CONTAINER_OF(node, struct request, node);
        if (!request->proto && !request->rerouted.awaits_resume)
            request_select(request);
    }
}

static kvf_status send_hello(struct conn *conn)
{
    const struct agent_state *agent = conn->agent;
    /* A removed peer may have been added again. The target must not take the connection that it has
     * by now for one that we gave up. */
    bool is_first = conn->out.candidates.is_first_endpoint &&
                    !(conn_is_retired(conn) && notifs_are_resuming(conn));
    struct header hello = {.kind = MESSAGE_HELLO,
                           .flags = (is_first ? FLAG_FIRST_ENDPOINT : 0) |
                                    (conn_is_optional(conn) ? FLAG_OPTIONAL : 0) |
                                    (conn_has_rma(conn) ? FLAG_RMA : 0),
                           .code = WIRE_VERSION,
                           .count = conn->payload_bytes,
                           .tag = agent->alias,
                           .epoch = atomic_load(&conn->out.peer->epoch),
                           .value = conn->out.peer->instance};
    char body[sizeof(uint64_t) + sizeof agent->name];
    conn->handshake.offered = our_capabilities(agent) | CAPABILITY_TOTALS;
    store_u64(body, conn->handshake.offered);
    memcpy(body + sizeof(uint64_t), agent->name, sizeof agent->name);
    if (!conn_send_message(conn, &hello, body, sizeof(uint64_t) + strlen(agent->name)))
        return KVF_IN_PROGRESS;
    conn->out.fence.announced_epoch = hello.epoch;
    conn->handshake.step = HANDSHAKE_HELLO_SENT;
    return KVF_OK;
}

static kvf_status send_proof(struct conn *conn)
{
    struct token *response = &conn->handshake.response;
    struct token proof;
    kvf_status status = nonce_draw(response);
    if (!status)
        status = prove(conn, &proof);
    if (status)
        return status;
    struct header header = header_with_token(MESSAGE_PROOF, &proof);
    if (!conn_send_message(conn, &header, response, sizeof *response))
        return KVF_IN_PROGRESS;
    conn->handshake.step = HANDSHAKE_PROOF_SENT;
    return KVF_OK;
}

static kvf_status establish_with_self(struct conn *conn)
{
    conn->capabilities = our_capabilities(conn->agent);
    kvf_status status = establish(conn);
    if (!status)
        select_waiting_requests(conn);
    return status;
}

bool handshake_progress(struct conn *conn)
{
    enum handshake_step step = conn->handshake.step;
    if (conn->state != CONN_HANDSHAKE || (step != HANDSHAKE_HELLO && step != HANDSHAKE_PROOF))
        return false;
    conn->handshake.sent_ns = conn->worker->now_ns;
    kvf_status status = !conn->port               ? establish_with_self(conn)
                        : step == HANDSHAKE_HELLO ? send_hello(conn)
                                                  : send_proof(conn);
    if (status < KVF_OK)
        conn_fail_with_last_error(conn, status);
    return status != KVF_IN_PROGRESS;
}

void handshake_mark_answered(struct conn *conn)
{
    LIST_FOR_EACH (node, &conn->out.requests)
        CONTAINER_OF(node, struct request, node)->was_answered = true;
}

static kvf_status take_challenge(struct conn *conn, const struct header *challenge)
{
    handshake_mark_answered(conn);
    if (!conn->agent->secret)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer has a KVFERRY_SECRET, and this agent has none");
    conn->handshake.challenge = token_of(challenge);
    conn->handshake.step = HANDSHAKE_PROOF;
    return KVF_OK;
}

static kvf_status check_welcome(struct conn *conn, const struct header *welcome,
                                struct reader *body)
{
    if (welcome->code != WIRE_VERSION)
        return fail_version("the peer's", welcome->code);
    if (welcome->count < KVF_MIN_PAYLOAD || welcome->count > conn->payload_bytes)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's frame size is not one that we offered");
    conn->capabilities = read_u64(body);
    if (body->failed || (conn->capabilities & ~conn->handshake.offered))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's capabilities are not ones that we offered");
    if (!conn->agent->secret)
        return KVF_OK;
    if (conn->handshake.step == HANDSHAKE_PROOF_SENT)
        return verify(conn, token_of(welcome));
    return KVF_FAIL(KVF_ERR_MISMATCH, "this agent has a KVFERRY_SECRET, and the peer has none");
}

static kvf_status take_welcome(struct conn *conn, const struct header *welcome, struct reader *body)
{
    struct initiator *out = &conn->out;
    kvf_status status = check_welcome(conn, welcome, body);
    if (!status)
        status = establish(conn);
    if (status)
        return status;
    conn->handshake.step = HANDSHAKE_DONE;
    conn->payload_bytes = welcome->count;
    filters_open(conn);
    /* A connection that only ever carries bulk requests sees no other RTT without a queue. */
    out->window.min_rtt_ns = conn->worker->now_ns - conn->handshake.sent_ns;
    out->notifs.credit.bytes = welcome->flags & FLAG_CREDIT ? NOTIF_CREDIT : 0;
    fence_confirm_epoch(conn);
    if (retransmit_oldest_ns(conn) == NEVER)
        retry_reset(conn);
    atomic_store(&out->peer->broken, false);
    if (conn->port == out->candidates.fallback.port &&
        !atomic_exchange(&conn->agent->warned_of_fallback, true))
        kvf_log(KVF_LOG_WARN,
                "peer '%s' is on this host, but takes the slower network route for all but mapped "
                "GPU memory: %s. Mount one folder in both and name it in KVFERRY_SOCKET_DIR, put "
                "both in one network namespace, or set KVFERRY_SAME_HOST=0 to accept this",
                out->peer->name, out->reason);
    select_waiting_requests(conn);
    return KVF_OK;
}

static kvf_status take_answer(struct conn *conn, const struct header *answer, struct reader *body)
{
    enum handshake_step step = conn->handshake.step;
    if (answer->kind == MESSAGE_CHALLENGE && step == HANDSHAKE_HELLO_SENT)
        return take_challenge(conn, answer);
    if (answer->kind == MESSAGE_WELCOME &&
        (step == HANDSHAKE_HELLO_SENT || step == HANDSHAKE_PROOF_SENT))
        return take_welcome(conn, answer, body);
    return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's first message is no handshake");
}

/* ---- The target ---- */

static kvf_status welcome(struct conn *conn)
{
    struct target *in = &conn->in;
    struct token proof = {{0}};
    conn->capabilities =
        conn->handshake.offered & (our_capabilities(conn->agent) | metrics_capability(conn->agent));
    kvf_status status = conn->agent->secret ? prove(conn, &proof) : KVF_OK;
    if (!status)
        status = admission_admit(conn);
    if (!status)
        status = epoch_join(conn);
    if (!status)
        status = session_begin(conn);
    if (!status)
        status = establish(conn);
    if (status)
        return status;
    conn->payload_bytes = (uint32_t)min_u64(conn->payload_bytes, in->hello.count);
    struct header answer = header_with_token(MESSAGE_WELCOME, &proof);
    answer.flags = credit_begin(conn) ? FLAG_CREDIT : 0;
    answer.code = WIRE_VERSION;
    answer.count = conn->payload_bytes;
    reply_when_landed(conn, answer);
    return KVF_OK;
}

static kvf_status challenge(struct conn *conn)
{
    kvf_status status = nonce_draw(&conn->handshake.challenge);
    if (status)
        return status;
    conn->handshake.step = HANDSHAKE_PROOF;
    reply_queue(conn, header_with_token(MESSAGE_CHALLENGE, &conn->handshake.challenge), false);
    return KVF_OK;
}

static kvf_status take_hello(struct conn *conn, const struct header *hello, struct reader *body)
{
    if (hello->kind == MESSAGE_HELLO && hello->code != WIRE_VERSION) {
        conn->in.is_owed_reason = true;
        return fail_version("the initiator's", hello->code);
    }
    conn->handshake.offered = read_u64(body);
    size_t name_length = body->left;
    if (hello->kind != MESSAGE_HELLO || body->failed || !name_length ||
        name_length > KVF_MAX_NAME_BYTES || hello->count < KVF_MIN_PAYLOAD)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the initiator's first message is no handshake");
    memcpy(conn->in.name, read_raw(body, name_length), name_length);
    if (hello->value != conn->agent->instance)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "this is not the agent that the metadata names");
    conn->in.hello = *hello;
    return conn->agent->secret ? challenge(conn) : welcome(conn);
}

static kvf_status take_proof(struct conn *conn, const struct header *proof, struct reader *body)
{
    struct token *response = &conn->handshake.response;
    if (proof->kind != MESSAGE_PROOF || body->left != sizeof *response)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the initiator gave no proof of KVFERRY_SECRET");
    memcpy(response, read_raw(body, body->left), sizeof *response);
    kvf_status status = verify(conn, token_of(proof));
    return status ? status : welcome(conn);
}

void handshake_receive(struct conn *conn, const struct header *header, struct reader *body)
{
    assert(conn->state == CONN_HANDSHAKE);
    kvf_status status = !conn->inbound                            ? take_answer(conn, header, body)
                        : conn->handshake.step == HANDSHAKE_PROOF ? take_proof(conn, header, body)
                                                                  : take_hello(conn, header, body);
    if (!status)
        return;
    if (conn->inbound)
        conn->in.is_owed_reason |= conn->in.name[0] != '\0';
    conn_fail_with_last_error(conn, status);
}
