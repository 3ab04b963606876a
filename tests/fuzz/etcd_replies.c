/* The answers of etcd's JSON gateway, from a server on loopback. */
#include "fuzz.h"

#include "metadata/exchange/driver.h"
#include "sys/clock.h"

#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define PORT 2379
#define HEADER "\"header\":{\"revision\":\"7\"}"

static int listener;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct writer body;

static void *serve(void *unused)
{
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd)) {
        char request[4 * KIB];
        if (recv(fd, request, sizeof request, 0) <= 0)
            continue;
        static const char head[] = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n";
        pthread_mutex_lock(&lock);
        send(fd, head, sizeof head - 1, MSG_NOSIGNAL | MSG_MORE);
        send(fd, body.data, body.length, MSG_NOSIGNAL);
        pthread_mutex_unlock(&lock);
        shutdown(fd, SHUT_WR);
        while (recv(fd, request, sizeof request, 0) > 0) {
        }
    }
    return unused;
}

void fuzz_prepare(void)
{
    const struct sockaddr_in address = {AF_INET, htons(PORT), {htonl(INADDR_LOOPBACK)}, {0}};
    pthread_t server;
    listener = socket(AF_INET, SOCK_STREAM, 0);
    require(listener >= 0 && !bind(listener, (const struct sockaddr *)&address, sizeof address));
    require(!listen(listener, 8) && !pthread_create(&server, NULL, serve, NULL));
}

static void answer_with(struct tamperer *tamperer, const char *text)
{
    pthread_mutex_lock(&lock);
    free(body.data);
    body = tamper_with_text(tamperer, text);
    pthread_mutex_unlock(&lock);
}

static bool hears_of_erasure(const struct store_driver *driver, void *store)
{
    struct key_part erased = {""};
    kvf_status status = driver->watch(store);
    if (!went_well(status))
        return false;
    do {
        status = driver->next_erased(store, -1, NEVER, &erased);
    } while (status == KVF_IN_PROGRESS);
    return went_well(status) && strcmp(erased.text, "peer") == 0;
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    const struct store_driver *driver = &kvf_etcd_driver_3;
    const struct store_config config = {.endpoints = (char[]){"127.0.0.1"},
                                        .prefix = (char[]){"/a"},
                                        .lease_s = 10,
                                        .timeout_ns = 60 * SECOND};
    struct tamperer tamperer = tamperer_from(input);
    void *store = NULL;
    require(driver->open(&config, -1, &store) == KVF_OK);

    uint64_t token = 0;
    struct writer blob = {0};
    answer_with(&tamperer, "{" HEADER ",\"kvs\":[{\"lease\":\"42\",\"value\":\"YmxvYg==\"}]}");
    bool succeeded = went_well(driver->read_marker(store, "peer", &token)) && token == 42;
    succeeded &= went_well(driver->read(store, "peer", "metadata", &blob)) && blob.length == 4;
    free(blob.data);

    answer_with(&tamperer,
                "{\"result\":{" HEADER ",\"created\":true}}\n{\"result\":{" HEADER
                ",\"canceled\":false,\"events\":[{\"kv\":{\"key\":\"L2EvcGVlci8=\"}}]}}\n");
    succeeded &= hears_of_erasure(driver, store);

    answer_with(&tamperer, "{\"error\":{\"grpc_code\":5,\"message\":\"lease not found\"}}");
    succeeded &= !went_well(driver->renew(store, 42));
    driver->close(store);
    return succeeded;
}
