/* Real transfers to a peer's endpoint, with every byte checked. */
#ifndef CLI_DOCTOR_ROUTE_TEST_H
#define CLI_DOCTOR_ROUTE_TEST_H

#include "doctor/endpoint.h"

struct route_test {
    const struct test_endpoint *endpoint;
    const char *peer, *backend;
    uint64_t arena;     /* the peer's */
    uint64_t gpu_inbox; /* the peer's, to move GPU memory; else 0 */
    const char *title;
    bool is_between_hosts;
    /* Unless this is KVF_ROUTE_NONE, any other route is a warning; for KVF_ROUTE_DIRECT, a failure.
     */
    kvf_route expected;
};

struct outcome {
    double bytes_per_s; /* the slower of READ and WRITE; 0 after a failure */
    kvf_route route;
    bool connected;
};

/* Reports one finding: the route with its latency and bandwidth, or what went wrong. */
struct outcome route_test_run(const struct route_test *test);

/* A bound on the time that route_test_run() takes, unless something hangs. */
double route_test_limit_s(int timeout_s);

/* Reads text at that offset of the peer's arena. */
bool route_test_read_text(const struct route_test *test, size_t offset, char *text,
                          size_t capacity);

/* The inbox that the peer's host_info names, or 0 unless both endpoints have GPU memory. */
uint64_t route_test_gpu_inbox(const struct route_test *test, const char *host_info);

#endif
