/* What the listener answers to one client. server.c moves the bytes. */
#ifndef KVF_EXCHANGE_SESSION_H
#define KVF_EXCHANGE_SESSION_H

#include "base/error.h"
#include "metadata/exchange/frame.h"
#include "sys/service.h"

#define OWN_HOST_ONLY                                                                              \
    "it serves only its own host. Set the same KVFERRY_SECRET on both hosts or, on a trusted "     \
    "network, give the listener an address, in KVFERRY_LISTEN_ADDRESS or in the call"

struct session {
    struct service_client io;
    kvf_agent *agent;
    const char *secret; /* or NULL */
    struct frame_head head;
    const struct command *command; /* that the head names */
    bool is_challenged, is_trusted;
    struct token challenge;
    char outcome[1 + ERROR_TEXT_BYTES]; /* the payload of a DONE */
};

/* Returns whether the head is that of a valid request. */
bool session_parse_head(struct session *session);
/* False for an untrusted client, whose payload is read only so that it receives the refusal. */
bool session_keeps_payload(const struct session *session);

/* Runs a complete request. Without `may_wait`, returns false and does nothing if the request would
 * have to wait for a peer. */
bool session_serve(struct session *session, bool may_wait);
/* Ends the request with that status. After KVF_ERR_BUSY, clients try again. */
void session_finish(struct session *session, kvf_status status);

#endif
