/* The library's own TCP transport, serving a backend for the peers that no NIC reaches.
 *
 * The network address of such a backend's port has two parts: bytes of its transport's address, and
 * bytes of TCP's. Either may be empty. */
#ifndef KVF_CORE_OWN_TCP_H
#define KVF_CORE_OWN_TCP_H

#include "base/error.h"
#include "core/catalog.h"

struct own_tcp {
    void *state;                       /* NULL where it is not used */
    char description_suffix[72];       /* for the reasons of routes */
    char why_unused[ERROR_TEXT_BYTES]; /* empty unless the settings left it no interface */
};

kvf_status own_tcp_open(struct own_tcp *own, const struct backend_type *type, void *backend);
void own_tcp_close(struct own_tcp *own);

#endif
