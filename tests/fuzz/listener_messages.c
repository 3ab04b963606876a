/* What a client sends to a listener with a secret, and to one without. */
#include "fuzz.h"

#include "metadata/exchange/client.h"
#include "metadata/exchange/frame.h"

#include <kvferry/exchange.h>

#include <sys/socket.h>

static const char *const secrets[] = {NULL, "a secret that the client lacks"};
static struct host_port listeners[COUNT_OF(secrets)];
static kvf_exchange *exchanges[COUNT_OF(secrets)];
static kvf_agent *agent;
static struct kvf_bytes metadata;

void fuzz_prepare(void)
{
    kvf_agent *client = make_agent("client", "TCP", NULL, 0);
    void *blob = NULL;
    require(kvf_metadata_export(client, NULL, &blob, &metadata.length) == KVF_OK);
    metadata.data = blob;
    kvf_agent_destroy(client);

    const struct kvf_exchange_opts opts = {
        .size = sizeof opts, .flags = KVF_EXCHANGE_LISTEN, .listen_address = "127.0.0.1"};
    for (size_t i = 0; i < COUNT_OF(secrets); i++) {
        setenv("KVFERRY_SECRET", secrets[i] ? secrets[i] : "", 1);
        agent = make_agent("listener", "TCP", NULL, 0);
        require(kvf_exchange_create(agent, &opts, &exchanges[i]) == KVF_OK);
        listeners[i] = (struct host_port){"127.0.0.1", kvf_exchange_port(exchanges[i])};
    }
}

static struct writer write_requests(struct tamperer *tamperer)
{
    static const struct credentials guess;
    const struct {
        const char *command;
        struct kvf_bytes payload;
    } requests[] = {{"HELO", {"", 0}},       {"AUTH", {&guess, sizeof guess}},
                    {"LOAD", metadata},      {"SYNC", {"", 0}},
                    {"INVL", {"client", 6}}, {"GONE", {"12345678client", 14}},
                    {"SEND", {"", 0}}};
    struct writer all = {0};
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        struct writer payload = tamper(tamperer, requests[i].payload);
        struct frame_head fitting = frame_head(requests[i].command, payload.length);
        struct writer head = tamper(tamperer, (struct kvf_bytes){&fitting, sizeof fitting});
        write_raw(&all, head.data, head.length);
        write_raw(&all, payload.data, payload.length);
        free(head.data);
        free(payload.data);
    }
    return all;
}

static bool obtains_metadata(const struct host_port *listener, const struct writer *requests)
{
    struct tcp_client tcp;
    tcp_client_init(&tcp, "listener", listener, -1, 60 * SECOND);
    require(tcp_client_connect(&tcp) == KVF_OK);
    bool obtained = false;
    if (tcp_client_send(&tcp, requests->data, requests->length) == KVF_OK) {
        shutdown(tcp.fd, SHUT_WR);
        struct writer payloads = {0};
        for (struct frame_head head;
             tcp_client_receive(&tcp, &head, sizeof head) == KVF_OK &&
             !tcp_client_append(&tcp, frame_payload_bytes(&head), &payloads);)
            obtained |= frame_is(&head, "LOAD", KVF_MAX_METADATA_BYTES);
        free(payloads.data);
    }
    tcp_client_close(&tcp);
    return obtained;
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    struct tamperer tamperer = tamperer_from(input);
    struct writer requests = write_requests(&tamperer);
    bool succeeded = obtains_metadata(&listeners[0], &requests);
    require(!obtains_metadata(&listeners[1], &requests));
    require(kvf_peer_check(agent, "client", KVF_MEM_DRAM, NULL, 0) == KVF_ERR_NOT_FOUND);
    free(requests.data);
    return succeeded;
}
