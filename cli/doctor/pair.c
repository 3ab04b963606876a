/* Two doctors, of which one listens and one connects. They take turns at trying every route, the
 * caller first. All that they must agree on passes through the metadata listener, which checks
 * the secret, and works when no route does: a turn has ended once the metadata lists the digest. */
#include <kvferry/exchange.h>

#include <stdio.h>
#include <string.h>

#include "doctor/checks.h"
#include "doctor/compare.h"
#include "doctor/isolate.h"
#include "doctor/route_test.h"
#include "doctor/routes.h"

#define LISTENER "doctor-listener"
#define CALLER "doctor-caller"
#define MAX_BACKENDS 16
#define POLL_MS 50

struct rendezvous {
    const struct plan *plan;
    struct test_endpoint endpoint;
    kvf_exchange *exchange;
    const char *peer;
    char names[256]; /* the endpoint's backends, cut apart */
    struct route_test
        control; /* a route that carries small messages; its backend is NULL if none does */
    char host_info[HOST_INFO_BYTES], digest[DIGEST_BYTES]; /* the other host's */
    bool has_digest;
};

/* The other host may have more backends, and a GPU. */
static double turn_limit_s(const struct plan *plan)
{
    return 6 * route_test_limit_s(plan->timeout_s);
}

static void recommend(const char *const *backends, const struct outcome *outcomes, size_t count)
{
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        best = outcomes[i].bytes_per_s > outcomes[best].bytes_per_s ? i : best;
    if (outcomes[best].route == KVF_ROUTE_SHARED_MEMORY ||
        outcomes[best].bytes_per_s <= 1.5 * outcomes[0].bytes_per_s)
        return;
    report(NOTE, "%s did better than %s", backends[best], backends[0]);
    advise("If `kvferry bench` agrees, name it in the `backends` of the agents on both hosts");
}

static void take_turn(struct rendezvous *rendezvous)
{
    const struct test_endpoint *endpoint = &rendezvous->endpoint;
    struct route_test test = {.endpoint = endpoint,
                              .peer = rendezvous->peer,
                              .is_between_hosts = true,
                              .arena = endpoint_find_arena(endpoint, rendezvous->peer)};
    memcpy(rendezvous->names, endpoint->backends, sizeof rendezvous->names);
    const char *backends[MAX_BACKENDS];
    struct outcome outcomes[MAX_BACKENDS];
    size_t count = 0;
    findings_share_all(true);
    for (char *rest = rendezvous->names; rest && count < MAX_BACKENDS; count++) {
        test.title = test.backend = backends[count] = strsep(&rest, ",");
        outcomes[count] = route_test_run(&test);
        if (outcomes[count].connected && !rendezvous->control.backend &&
            route_test_read_text(&test, offsetof(struct arena, host_info), rendezvous->host_info,
                                 HOST_INFO_BYTES))
            rendezvous->control = test;
    }
    recommend(backends, outcomes, count);

    test.gpu_inbox =
        rendezvous->control.backend ? route_test_gpu_inbox(&test, rendezvous->host_info) : 0;
    for (size_t i = 0; test.gpu_inbox && i < count; i++) {
        char title[64];
        snprintf(title, sizeof title, "%s, GPU memory", backends[i]);
        test.title = title;
        test.backend = backends[i];
        if (outcomes[i].bytes_per_s > 0)
            route_test_run(&test);
    }
    findings_share_all(false);
}

static void read_digest(struct rendezvous *rendezvous)
{
    rendezvous->has_digest =
        rendezvous->control.backend &&
        route_test_read_text(&rendezvous->control, offsetof(struct arena, digest),
                             rendezvous->digest, sizeof rendezvous->digest);
}

/* Each host compares for itself, so this comes after the digest. */
static void conclude(struct rendezvous *rendezvous)
{
    if (!rendezvous->control.backend) {
        report(NOTE, "with no route, the hosts cannot be compared; read the other's report too");
        return;
    }
    compare_hosts(rendezvous->endpoint.arena->host_info, rendezvous->host_info);

    char host[128] = "";
    char title[192];
    host_info_find(rendezvous->host_info, "host", 0, host, sizeof host);
    snprintf(title, sizeof title, "Reported by the other host, %s", host);
    findings_heading(title);
    if (rendezvous->has_digest) {
        findings_replay(rendezvous->digest);
    } else {
        report(FAILURE, "its findings cannot be read, over a route that had worked");
        advise("Read its own report");
    }
}

static void report_secret(void)
{
    report(FINE, "the other doctor is there, and %s",
           is_set("KVFERRY_SECRET") ? "has the same secret" : "neither host has a secret");
}

static void report_unfinished(const char *why)
{
    report(FAILURE, "the other doctor did not finish: %s", why);
    advise("Read its report, and give both the same --timeout");
}

/* ---- The caller ---- */

static kvf_status fetch(const struct rendezvous *rendezvous)
{
    const struct plan *plan = rendezvous->plan;
    kvf_status status =
        kvf_exchange_fetch(rendezvous->exchange, LISTENER, plan->host, plan->port, NULL);
    return status == KVF_OK ? kvf_exchange_wait(rendezvous->exchange, LISTENER, -1) : status;
}

static kvf_status send_metadata(const struct rendezvous *rendezvous)
{
    return kvf_exchange_send(rendezvous->exchange, rendezvous->plan->host, rendezvous->plan->port,
                             NULL, NULL);
}

static void report_no_contact(const struct plan *plan, kvf_status status)
{
    const char *error = kvf_last_error();
    report(FAILURE, "%s", error);
    if (status == KVF_ERR_MISMATCH && strstr(error, "KVFERRY_LISTEN_ADDRESS"))
        advise("Give both hosts the same KVFERRY_SECRET, or add --bind %s there", plan->host);
    else if (status == KVF_ERR_MISMATCH && strstr(error, "KVFERRY_SECRET"))
        advise("Give both hosts the same KVFERRY_SECRET");
    else if (status == KVF_ERR_DISCONNECTED)
        advise("Run `kvferry doctor --listen --port %d` there. If it runs, check the address, its "
               "KVFERRY_LISTEN_ADDRESS, and that the firewall lets TCP through to that port",
               plan->port);
    else
        advise("That port must be a doctor's, of the same kvferry, with a backend in common");
}

static void call(struct rendezvous *rendezvous)
{
    const struct plan *plan = rendezvous->plan;
    kvf_status status = fetch(rendezvous);
    if (status == KVF_OK)
        status = send_metadata(rendezvous);
    if (status != KVF_OK) {
        report_no_contact(plan, status);
        return;
    }
    report_secret();
    take_turn(rendezvous);
    endpoint_publish_digest(&rendezvous->endpoint);

    status = send_metadata(rendezvous);
    double deadline = seconds_now() + turn_limit_s(plan);
    while (status == KVF_OK && !endpoint_sees_digest(&rendezvous->endpoint, LISTENER)) {
        sleep_ms(4 * POLL_MS);
        status = seconds_now() < deadline ? fetch(rendezvous) : KVF_IN_PROGRESS;
    }
    if (status != KVF_OK) {
        report_unfinished(status == KVF_IN_PROGRESS ? "it took too long" : kvf_last_error());
        return;
    }
    read_digest(rendezvous);
    kvf_exchange_invalidate(rendezvous->exchange, plan->host, plan->port);
    conclude(rendezvous);
}

/* ---- The listener ---- */

static bool caller_is_here(const struct test_endpoint *endpoint)
{
    return endpoint_find_arena(endpoint, CALLER) != 0;
}

static bool caller_has_left(const struct test_endpoint *endpoint)
{
    return !caller_is_here(endpoint);
}

static bool caller_has_finished(const struct test_endpoint *endpoint)
{
    return endpoint_sees_digest(endpoint, CALLER);
}

static bool await(const struct test_endpoint *endpoint, bool (*event)(const struct test_endpoint *),
                  double limit_s)
{
    for (double deadline = seconds_now() + limit_s; !event(endpoint); sleep_ms(POLL_MS)) {
        if (seconds_now() > deadline)
            return false;
    }
    return true;
}

static void serve_caller(struct rendezvous *rendezvous)
{
    const struct plan *plan = rendezvous->plan;
    const struct test_endpoint *endpoint = &rendezvous->endpoint;
    int port = kvf_exchange_port(rendezvous->exchange);
    report(NOTE, "listening on port %d, for %d s", port, plan->wait_s);
    if (plan->host || is_set("KVFERRY_LISTEN_ADDRESS") || is_set("KVFERRY_SECRET"))
        advise("On the other host, run `kvferry doctor --connect THIS_HOST --port %d`", port);
    else
        advise("Other hosts will be refused. To let one in, start again with --bind and an address "
               "of this host, or with the same KVFERRY_SECRET on both");
    if (!await(endpoint, caller_is_here, plan->wait_s)) {
        report(FAILURE, "no doctor got through within %d s", plan->wait_s);
        advise("If one tried, its report says why");
        return;
    }
    report_secret();
    if (!await(endpoint, caller_has_finished, turn_limit_s(plan))) {
        report_unfinished("it took too long");
        return;
    }
    take_turn(rendezvous);
    /* The caller may leave once it has ours. */
    read_digest(rendezvous);
    endpoint_publish_digest(endpoint);
    conclude(rendezvous);
    await(endpoint, caller_has_left, route_test_limit_s(plan->timeout_s));
}

static void meet(const void *argument)
{
    const struct plan *plan = argument;
    static struct rendezvous rendezvous;
    rendezvous.plan = plan;
    rendezvous.peer = plan->listens ? CALLER : LISTENER;
    if (!endpoint_open(&rendezvous.endpoint, plan->listens ? LISTENER : CALLER, plan->backends,
                       plan->has_gpu, plan->timeout_s))
        return;
    describe_this_host(rendezvous.endpoint.arena->host_info, plan->listens ? NULL : plan->host);

    struct kvf_exchange_opts opts = {.size = sizeof opts,
                                     .fetch_timeout_ms = (uint32_t)plan->wait_s * 1000};
    if (plan->listens) {
        opts.flags = KVF_EXCHANGE_LISTEN;
        opts.listen_address = plan->host;
        opts.listen_port = plan->port;
    }
    if (kvf_exchange_create(rendezvous.endpoint.agent, &opts, &rendezvous.exchange) != KVF_OK) {
        report(FAILURE, "%s", kvf_last_error());
        if (plan->listens)
            advise("Choose a free --port, and an address of this host in --bind");
        return;
    }
    if (plan->listens)
        serve_caller(&rendezvous);
    else
        call(&rendezvous);
    /* Destroying the exchange lets the listener finish its answer. */
    kvf_exchange_destroy(rendezvous.exchange);
}

void try_other_host(const struct plan *plan)
{
    isolate("the test between the hosts", 2.0 * plan->wait_s + 3 * turn_limit_s(plan), meet, plan);
}
