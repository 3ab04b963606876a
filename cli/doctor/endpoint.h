/* One end of a route test: an agent with the memory that the test needs. */
#ifndef CLI_DOCTOR_ENDPOINT_H
#define CLI_DOCTOR_ENDPOINT_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

#include "doctor/findings.h"

#define TEST_BYTES ((size_t)8 << 20)
#define HOST_INFO_BYTES ((size_t)8 << 10)

/* Other hosts rely on this layout. It lies at one of a few agreed addresses, so that metadata is
 * all that a peer needs, and it can be tried even if no route leads back. */
struct arena {
    char host_info[HOST_INFO_BYTES]; /* lines of a key and a value, about the host */
    unsigned char inbox[TEST_BYTES]; /* the peer writes it, and reads it back */
    unsigned char own[TEST_BYTES];   /* the local side of our requests */
    char digest[DIGEST_BYTES];       /* registered only once it is final */
};

struct test_endpoint {
    kvf_agent *agent;
    int timeout_s;
    struct arena *arena;
    uint64_t gpu_inbox, gpu_own; /* 0 without a GPU */
    char backends[256];          /* those that have the memory, with commas */
};

/* Leaves out, as a failure, each of `backends` that cannot start. Returns whether any did. */
bool endpoint_open(struct test_endpoint *endpoint, const char *name, const char *backends,
                   bool with_gpu, int timeout_s);

void endpoint_publish_digest(const struct test_endpoint *endpoint);

void host_info_add(char *host_info, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Copies the value of the index-th line with that key. */
bool host_info_find(const char *host_info, const char *key, size_t index, char *value,
                    size_t capacity);

/* The address of the peer's arena, or 0 if its metadata has none. */
uint64_t endpoint_find_arena(const struct test_endpoint *endpoint, const char *peer);

bool endpoint_sees_digest(const struct test_endpoint *endpoint, const char *peer);

#endif
