/* The connections of aws-c-auth's providers. */
#ifndef KVF_BACKENDS_OBJ_FETCHER_NETWORK_H
#define KVF_BACKENDS_OBJ_FETCHER_NETWORK_H

#include <aws/auth/credentials.h>

struct network {
    struct aws_client_bootstrap *bootstrap;
    struct aws_tls_ctx *tls;
    struct aws_auth_http_system_vtable *functions;
};

/* The latest answer of a server. Read it only while no provider is at work. */
extern struct http_answer {
    int status; /* 0 if there was none */
    int error;  /* of the connection, which the providers do not pass on */
    size_t length;
    char text[16384];
} http_answer;

/* `sts_url` is NULL for a provider that asks another service. */
struct network network_open(const char *sts_url, const char *ca_bundle);

#endif
