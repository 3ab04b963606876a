/* The library's own TCP carrier, standing in for a backend that would use nothing but TCP itself.
 * It is faster, and takes several paths. Its ports are listed in the metadata as one more backend,
 * which older versions pass over, so it is used only where both sides have it. */
#ifndef KVF_CORE_OWN_TCP_H
#define KVF_CORE_OWN_TCP_H

#include "core/catalog.h"
#include "metadata/blob.h"

struct own_tcp {
    void *state; /* NULL where it is not used */
    char name[40];
    char remark[72]; /* for the reasons of routes */
};

/* Leaves it unused where the backend wants none, or, with a warning, where it cannot be had. */
void own_tcp_open(struct own_tcp *own, const struct backend_type *type, void *backend);
void own_tcp_close(struct own_tcp *own);

/* Gives the peer's backend the addresses of its own TCP. False unless both sides have it. */
bool own_tcp_take_addresses(const struct own_tcp *own, const struct blob *blob,
                            struct blob_backend *theirs);

#endif
