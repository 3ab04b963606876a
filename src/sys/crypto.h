/* The host's OpenSSL libcrypto, 1.1 or later. It is loaded on demand, so the build needs no OpenSSL
 * and the wheel carries none. A plugin that uses it compiles crypto.c in. */
#ifndef KVF_SYS_CRYPTO_H
#define KVF_SYS_CRYPTO_H

#include <kvferry/backend.h>

#include <sys/uio.h>

#define SHA256_BYTES 32

/* Call it before anything below. KVF_ERR_UNSUPPORTED: libcrypto is missing, and the error's text
 * says that `user` needs it. Any thread. */
kvf_status crypto_load(const char *user);

/* Hashes whole vectors, which hold `length` bytes together. False if OpenSSL fails. */
bool sha256(const struct iovec *vectors, uint64_t length, uint8_t digest[SHA256_BYTES]);

/* The digest may overwrite the key. False if OpenSSL fails. */
bool hmac_sha256(struct kvf_bytes key, struct kvf_bytes data, uint8_t digest[SHA256_BYTES]);

/* The functions that need no wrapper: CRYPTO_memcmp(), EVP_EncodeBlock() and EVP_DecodeBlock(). */
extern struct libcrypto {
    int (*compare)(const void *a, const void *b, size_t length);
    int (*encode_base64)(char *text, const void *data, int length);
    int (*decode_base64)(void *data, const char *text, int length);
} libcrypto;

#endif
