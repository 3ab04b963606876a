/* Proofs are HMAC-SHA-256. OpenSSL is loaded only when a secret is set. */
#include "sys/secret.h"

#include "base/codec.h"
#include "base/util.h"
#include "sys/crypto.h"
#include "sys/identity.h"

#include <stdlib.h>

#define WEAK_SECRET_BYTES 16
#define MAX_SECRET_BYTES 4096
#define MAX_CLAIM_BYTES 640

static kvf_status check_usable(const char *secret)
{
    if (strlen(secret) > MAX_SECRET_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "KVFERRY_SECRET has over %d bytes", MAX_SECRET_BYTES);
    if (strlen(secret) < WEAK_SECRET_BYTES)
        kvf_log(KVF_LOG_WARN,
                "KVFERRY_SECRET is short enough to guess; try `openssl rand -hex 32`");
    /* A proof now finds an OpenSSL that lacks the algorithm, before any peer does. */
    kvf_status status = crypto_load("KVFERRY_SECRET");
    return status ? status
                  : secret_prove(secret, &(struct claim){.role = "test"}, &(struct token){0});
}

kvf_status secret_load(char **secret_out)
{
    char *secret = NULL;
    kvf_status status = kvf_setting("KVFERRY_SECRET", &secret);
    if (secret && !*secret) {
        kvf_log(KVF_LOG_WARN, "KVFERRY_SECRET is empty, so nobody is authenticated");
        free(secret);
        secret = NULL;
    }
    if (secret)
        status = check_usable(secret);
    if (status)
        secret_free(secret);
    else
        *secret_out = secret;
    return status;
}

void secret_free(char *secret)
{
    if (secret)
        explicit_bzero(secret, strlen(secret));
    free(secret);
}

kvf_status nonce_draw(struct token *nonce_out)
{
    return random_bytes(nonce_out, sizeof *nonce_out);
}

kvf_status secret_prove(const char *secret, const struct claim *claim, struct token *proof_out)
{
    const struct kvf_bytes parts[] = {{claim->role, strlen(claim->role) + 1},
                                      {&claim->challenge, sizeof claim->challenge},
                                      {&claim->response, sizeof claim->response},
                                      claim->subject};
    char text[MAX_CLAIM_BYTES];
    char *end = text;
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        keep_bytes(&end, parts[i]);
    uint8_t digest[SHA256_BYTES];
    if (!hmac_sha256((struct kvf_bytes){secret, strlen(secret)},
                     (struct kvf_bytes){text, (size_t)(end - text)}, digest))
        return KVF_FAIL(KVF_ERR_BACKEND, "OpenSSL cannot compute HMAC-SHA-256 for KVFERRY_SECRET");
    memcpy(proof_out->bytes, digest, sizeof proof_out->bytes);
    return KVF_OK;
}

kvf_status secret_verify(const char *secret, const struct claim *claim, const struct token *proof)
{
    struct token expected;
    kvf_status status = secret_prove(secret, claim, &expected);
    if (!status && libcrypto.compare(&expected, proof, sizeof expected) != 0)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the two sides have different values of KVFERRY_SECRET");
    return status;
}
