/* Tests of each route: within this host, or to a doctor on another. */
#ifndef CLI_DOCTOR_ROUTES_H
#define CLI_DOCTOR_ROUTES_H

#include <stdbool.h>

struct plan {
    char backends[256];    /* with commas, the default first */
    char rdma_backend[32]; /* the one that is held to GPUDirect RDMA */
    bool has_gpu;
    int timeout_s;

    /* Between two hosts. */
    bool listens;
    const char *host; /* to connect to; or to listen on, and then it may be NULL */
    int port;
    int wait_s;
};

void try_local_routes(const struct plan *plan);
/* Fails the host unless that backend moves GPU memory through a NIC. */
void try_gpudirect(const struct plan *plan);
void try_other_host(const struct plan *plan);

#endif
