/* What the listener answers to one client. server.c moves the bytes. */
#ifndef KVF_EXCHANGE_SESSION_H
#define KVF_EXCHANGE_SESSION_H

#include "base/error.h"
#include "metadata/exchange/frame.h"

#define OWN_HOST_ONLY                                                                              \
    "it serves only its own host. Set the same KVFERRY_SECRET on both hosts or, on a trusted "     \
    "network, give the listener an address, in KVFERRY_LISTEN_ADDRESS or in the call"

struct session {
    kvf_agent *agent;
    const char *secret; /* or NULL */
    struct frame_head head;
    struct writer buffer; /* the request's payload, then the answer */
    bool answering;
    bool is_dared, is_trusted;
    struct token challenge;
    char outcome[1 + ERROR_TEXT_BYTES]; /* the payload of a DONE */
};

/* Both go by the head. A stranger's payload is read only so that it gets to hear the refusal. */
bool session_has_request(const struct session *session);
bool session_keeps_payload(const struct session *session);

/* Takes a whole request, and sets `answering` if it has an answer. Returns false, having done
 * nothing, for one that must wait for a peer unless `may_wait`. */
bool session_serve(struct session *session, bool may_wait);
/* Ends such a request with KVF_ERR_BUSY, after which clients try again. */
void session_refuse_busy(struct session *session);

void session_empty_buffer(struct session *session);

#endif
