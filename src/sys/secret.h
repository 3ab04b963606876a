/* KVFERRY_SECRET, and proofs that one knows it. docs/security.md has the protocol. */
#ifndef KVF_SYS_SECRET_H
#define KVF_SYS_SECRET_H

#include <kvferry/backend.h>

/* A nonce or a proof. It fits the three words of a frame header. */
struct token {
    uint8_t bytes[24];
};

/* What a proof is about. Each side draws one of the nonces, so none can be used twice. */
struct claim {
    const char *role; /* of the prover, so that no proof can be sent back or used elsewhere */
    struct token challenge, response;
    struct kvf_bytes subject; /* up to 512 bytes */
};

/* *secret_out is NULL when none is set. KVF_ERR_UNSUPPORTED: one is, and OpenSSL is missing. */
kvf_status secret_load(char **secret_out);
void secret_free(char *secret);

kvf_status nonce_draw(struct token *nonce_out);
kvf_status secret_prove(const char *secret, const struct claim *claim, struct token *proof_out);
/* KVF_ERR_MISMATCH: the proof is wrong. */
kvf_status secret_verify(const char *secret, const struct claim *claim, const struct token *proof);

#endif
