/* How every part that uses libcurl has it behave. The library itself never includes this. */
#ifndef KVF_SYS_CURL_OPTIONS_H
#define KVF_SYS_CURL_OPTIONS_H

#include <kvferry/backend.h>

#include <curl/curl.h>
#include <stdbool.h>

/* CURLOPT_QUICK_EXIT, of libcurl 7.87. The host may have that where the build did not. */
#define OPTION_QUICK_EXIT ((CURLoption)(CURLOPTTYPE_LONG + 322))

/* A program that forks or runs others should not pass them its connections. */
static inline curl_socket_t open_private_socket(void *unused, curlsocktype purpose,
                                                struct curl_sockaddr *address)
{
    (void)unused;
    (void)purpose;
    return kvf_socket(address->family, address->socktype, address->protocol);
}

/* Returns true on failure, as libcurl does. */
static inline bool set_usual_curl_options(CURL *handle)
{
    /* Ending a transfer would otherwise wait for its name lookup. That thread frees itself. */
    (void)curl_easy_setopt(handle, OPTION_QUICK_EXIT, 1L);
    return curl_easy_setopt(handle, CURLOPT_PROXY, "") || /* whatever the environment says */
           curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) ||
           curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L) ||
           curl_easy_setopt(handle, CURLOPT_OPENSOCKETFUNCTION, open_private_socket);
}

#endif
