/* JSON over HTTP to whichever member of an etcd cluster answers. */
#ifndef KVF_ETCD_GATEWAY_H
#define KVF_ETCD_GATEWAY_H

#include "metadata/exchange/driver.h"

#include <curl/curl.h>
#include <jansson.h>

#define MAX_MEMBERS 16
#define URL_BYTES 320

struct transfer {
    CURL *handle; /* NULL unless a transfer is under way */
    struct curl_slist *headers;
    size_t member;
    struct writer received;
    bool ended;
    CURLcode result;
    char error[CURL_ERROR_SIZE];
};

struct gateway {
    char members[MAX_MEMBERS][URL_BYTES];
    size_t member_count;
    size_t preferred; /* the member to try first */
    int cancel_fd;
    const struct store_config *config;
    char *authorization; /* the header with the token of the last login, or NULL */
    bool must_log_in;
    CURLM *multi; /* keeps connections between calls */
    struct transfer call, stream;
};

/* Call gateway_close() even after a failure. */
kvf_status gateway_open(struct gateway *gateway, const struct store_config *config, int cancel_fd);
void gateway_close(struct gateway *gateway);

/* Takes over the request, which is NULL if memory ran out. The caller releases *answer_out, unless
 * answer_out is NULL. A request may reach etcd more than once.
 * KVF_ERR_ACTIVE: what the request creates exists. KVF_ERR_LIMIT: it is too large. */
kvf_status gateway_call(struct gateway *gateway, const char *path, json_t *request,
                        json_t **answer_out);

/* As gateway_call(), for a call with many answers. It awaits and drops the first, and ends the
 * previous stream. */
kvf_status gateway_stream(struct gateway *gateway, const char *path, json_t *request);

/* KVF_IN_PROGRESS: no answer came before the deadline, or before wake_fd was readable. */
kvf_status gateway_next(struct gateway *gateway, int wake_fd, uint64_t deadline,
                        json_t **answer_out);

#endif
