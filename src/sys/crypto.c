#include "sys/crypto.h"

#include "base/util.h"
#include "sys/dynlib.h"

#include <pthread.h>
#include <stdio.h>

/* Workers may still be in a handshake while the process exits. */
#define OPENSSL_INIT_NO_ATEXIT 0x80000

struct libcrypto libcrypto;
static int (*init)(uint64_t options, const void *settings);
static const void *(*evp_sha256)(void);
static void *(*context_new)(void);
static void (*context_free)(void *context);
static int (*digest_init)(void *context, const void *type, void *engine);
static int (*digest_update)(void *context, const void *data, size_t length);
static int (*digest_final)(void *context, uint8_t *digest, unsigned *length);
static uint8_t *(*hmac)(const void *type, const void *key, int key_length, const void *data,
                        size_t length, uint8_t *digest, unsigned *digest_length);
static char failure[320]; /* empty once it is loaded */

static void load(void)
{
    static const char *const names[] = {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1"};
    static const struct dynlib_symbol symbols[] = {
        {"OPENSSL_init_crypto", (void *)&init, false},
        {"EVP_sha256", (void *)&evp_sha256, false},
        {"EVP_MD_CTX_new", (void *)&context_new, false},
        {"EVP_MD_CTX_free", (void *)&context_free, false},
        {"EVP_DigestInit_ex", (void *)&digest_init, false},
        {"EVP_DigestUpdate", (void *)&digest_update, false},
        {"EVP_DigestFinal_ex", (void *)&digest_final, false},
        {"HMAC", (void *)&hmac, false},
        {"CRYPTO_memcmp", (void *)&libcrypto.compare, false},
        {"EVP_EncodeBlock", (void *)&libcrypto.encode_base64, false},
        {"EVP_DecodeBlock", (void *)&libcrypto.decode_base64, false},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *why = dynlib_load(names[i], RTLD_NOW, symbols, COUNT_OF(symbols));
        if (!why && init(OPENSSL_INIT_NO_ATEXIT, NULL)) {
            failure[0] = '\0';
            return;
        }
        if (i == 0)
            snprintf(failure, sizeof failure, "%s", why ? why : "it did not start");
    }
}

kvf_status crypto_load(const char *user)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (failure[0])
        return KVF_FAIL(KVF_ERR_UNSUPPORTED,
                        "%s needs OpenSSL's libcrypto, 1.1 or later; install it: %s", user,
                        failure);
    return KVF_OK;
}

bool sha256(const struct iovec *vectors, uint64_t length, uint8_t digest[SHA256_BYTES])
{
    void *context = context_new();
    bool ok = context && digest_init(context, evp_sha256(), NULL);
    for (; ok && length; length -= vectors++->iov_len)
        ok = digest_update(context, vectors->iov_base, vectors->iov_len);
    ok = ok && digest_final(context, digest, NULL);
    context_free(context);
    return ok;
}

bool hmac_sha256(struct kvf_bytes key, struct kvf_bytes data, uint8_t digest[SHA256_BYTES])
{
    return hmac(evp_sha256(), key.data, (int)key.length, data.data, data.length, digest, NULL);
}
