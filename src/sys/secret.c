/* Proofs are HMAC-SHA-256, by the host's OpenSSL, which is loaded only when a secret is set. */
#include "sys/secret.h"

#include "base/codec.h"
#include "base/error.h"
#include "base/util.h"
#include "sys/identity.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define SHORT_SECRET_BYTES 16
#define LONGEST_SECRET_BYTES 4096
#define LONGEST_CLAIM_BYTES 640
#define DIGEST_ROOM 64 /* EVP_MAX_MD_SIZE */
/* Workers may still be greeting peers while the process exits. */
#define OPENSSL_INIT_NO_ATEXIT 0x80000

static struct {
    int (*init)(uint64_t options, const void *settings);
    const void *(*sha256)(void);
    unsigned char *(*hmac)(const void *digest, const void *key, int key_length,
                           const unsigned char *data, size_t length, unsigned char *result,
                           unsigned *result_length);
    int (*compare)(const void *a, const void *b, size_t length);
    char failure[320]; /* empty once it is loaded */
} openssl;

static bool find(void *library, const char *name, void *function_out)
{
    void *function = dlsym(library, name);
    memcpy(function_out, &function, sizeof function);
    return function != NULL;
}

static void load_openssl(void)
{
    static const char *const names[] = {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        void *library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
        if (library && find(library, "OPENSSL_init_crypto", &openssl.init) &&
            find(library, "EVP_sha256", &openssl.sha256) && find(library, "HMAC", &openssl.hmac) &&
            find(library, "CRYPTO_memcmp", &openssl.compare) &&
            openssl.init(OPENSSL_INIT_NO_ATEXIT, NULL)) {
            openssl.failure[0] = '\0';
            return;
        }
        const char *why = dlerror();
        if (i == 0)
            snprintf(openssl.failure, sizeof openssl.failure, "%s", why ? why : "it did not start");
    }
}

static kvf_status check_usable(const char *secret)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (strlen(secret) > LONGEST_SECRET_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "KVFERRY_SECRET has over %d bytes", LONGEST_SECRET_BYTES);
    if (strlen(secret) < SHORT_SECRET_BYTES)
        kvf_log(KVF_LOG_WARN,
                "KVFERRY_SECRET is short enough to guess; try `openssl rand -hex 32`");
    pthread_once(&once, load_openssl);
    if (openssl.failure[0])
        return KVF_FAIL(KVF_ERR_UNSUPPORTED,
                        "KVFERRY_SECRET needs OpenSSL's libcrypto, 1.1 or later; install it: %s",
                        openssl.failure);
    struct token trial;
    return secret_prove(secret, &(struct claim){.role = "trial"}, &trial);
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
    kvf_status status = KVF_OK;
    for (size_t at = 0; !status && at < sizeof nonce_out->bytes; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        status = random_id(&word);
        store_u64(nonce_out->bytes + at, word);
    }
    return status;
}

kvf_status secret_prove(const char *secret, const struct claim *claim, struct token *proof_out)
{
    const struct kvf_bytes parts[] = {{claim->role, strlen(claim->role) + 1},
                                      {&claim->challenge, sizeof claim->challenge},
                                      {&claim->response, sizeof claim->response},
                                      claim->subject};
    char text[LONGEST_CLAIM_BYTES];
    char *end = text;
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        keep_bytes(&end, parts[i]);
    unsigned char digest[DIGEST_ROOM];
    if (!openssl.hmac(openssl.sha256(), secret, (int)strlen(secret), (unsigned char *)text,
                      (size_t)(end - text), digest, &(unsigned){0}))
        return KVF_FAIL(KVF_ERR_BACKEND, "OpenSSL cannot compute HMAC-SHA-256 for KVFERRY_SECRET");
    memcpy(proof_out->bytes, digest, sizeof proof_out->bytes);
    return KVF_OK;
}

kvf_status secret_verify(const char *secret, const struct claim *claim, const struct token *proof)
{
    struct token expected;
    kvf_status status = secret_prove(secret, claim, &expected);
    if (!status && openssl.compare(&expected, proof, sizeof expected) != 0)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the two sides have different values of KVFERRY_SECRET");
    return status;
}
