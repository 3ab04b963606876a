/* Two doctors, of which one listens and one connects. They take turns at trying every route, the
 * caller first. All that they must agree on passes through the metadata listener, which checks
 * the secret, and works when no route does: a turn has ended once the metadata lists the digest. */
#include <kvferry/exchange.h>

#include <stdio.h>
#include <string.h>

#include "doctor/compare.h"
#include "doctor/isolate.h"
#include "doctor/routes.h"
#include "doctor/trial.h"

#define LISTENER "doctor-listener"
#define CALLER "doctor-caller"
#define MOST_BACKENDS 16
#define POLL_MS 50

struct meeting {
    const struct plan *plan;
    struct station station;
    kvf_exchange *exchange;
    const char *peer;
    char names[256];   /* the station's backends, cut apart */
    struct trial talk; /* a way that carries small messages, if it has a backend */
    char card[CARD_BYTES], digest[DIGEST_BYTES]; /* the other host's */
    bool has_digest;
};

/* The other host may have more backends, and a GPU. */
static double turn_limit_s(const struct plan *plan)
{
    return 6 * trial_limit_s(plan->timeout_s);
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

static void take_turn(struct meeting *meeting)
{
    const struct station *station = &meeting->station;
    struct trial trial = {.station = station,
                          .peer = meeting->peer,
                          .arena = station_find_arena(station, meeting->peer)};
    memcpy(meeting->names, station->backends, sizeof meeting->names);
    const char *backends[MOST_BACKENDS];
    struct outcome outcomes[MOST_BACKENDS];
    size_t count = 0;
    findings_share_all(true);
    for (char *rest = meeting->names; rest && count < MOST_BACKENDS; count++) {
        trial.title = trial.backend = backends[count] = strsep(&rest, ",");
        outcomes[count] = trial_run(&trial);
        if (outcomes[count].connected && !meeting->talk.backend &&
            trial_read_text(&trial, offsetof(struct arena, card), meeting->card, CARD_BYTES))
            meeting->talk = trial;
    }
    recommend(backends, outcomes, count);

    trial.gpu_inbox = meeting->talk.backend ? trial_gpu_inbox(&trial, meeting->card) : 0;
    for (size_t i = 0; trial.gpu_inbox && i < count; i++) {
        char title[64];
        snprintf(title, sizeof title, "%s, GPU memory", backends[i]);
        trial.title = title;
        trial.backend = backends[i];
        if (outcomes[i].bytes_per_s > 0)
            trial_run(&trial);
    }
    findings_share_all(false);
}

static void read_digest(struct meeting *meeting)
{
    meeting->has_digest =
        meeting->talk.backend && trial_read_text(&meeting->talk, offsetof(struct arena, digest),
                                                 meeting->digest, sizeof meeting->digest);
}

/* Each host compares for itself, so this comes after the digest. */
static void conclude(struct meeting *meeting)
{
    if (!meeting->talk.backend) {
        report(NOTE, "with no route, the hosts cannot be compared; read the other's report too");
        return;
    }
    compare_hosts(meeting->station.arena->card, meeting->card);

    char host[128] = "";
    char title[192];
    card_find(meeting->card, "host", 0, host, sizeof host);
    snprintf(title, sizeof title, "Reported by the other host, %s", host);
    findings_heading(title);
    if (meeting->has_digest) {
        findings_replay(meeting->digest);
    } else {
        report(FAILURE, "its findings cannot be read, over a route that had worked");
        advise("Read its own report");
    }
}

static bool is_set(const char *setting)
{
    char *value = NULL;
    bool has_value = kvf_setting(setting, &value) == KVF_OK && value && *value;
    kvf_free(value);
    return has_value;
}

static void report_secret(void)
{
    report(FINE, "the other doctor is there, and %s",
           is_set("KVFERRY_SECRET") ? "has the same secret" : "neither host has a secret");
}

static void report_desertion(const char *why)
{
    report(FAILURE, "the other doctor did not finish: %s", why);
    advise("Read its report, and give both the same --timeout");
}

/* ---- The caller ---- */

static kvf_status fetch(const struct meeting *meeting)
{
    const struct plan *plan = meeting->plan;
    kvf_status status =
        kvf_exchange_fetch(meeting->exchange, LISTENER, plan->host, plan->port, NULL);
    return status == KVF_OK ? kvf_exchange_wait(meeting->exchange, LISTENER, -1) : status;
}

static kvf_status send_metadata(const struct meeting *meeting)
{
    return kvf_exchange_send(meeting->exchange, meeting->plan->host, meeting->plan->port, NULL,
                             NULL);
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

static void call(struct meeting *meeting)
{
    const struct plan *plan = meeting->plan;
    kvf_status status = fetch(meeting);
    if (status == KVF_OK)
        status = send_metadata(meeting);
    if (status != KVF_OK) {
        report_no_contact(plan, status);
        return;
    }
    report_secret();
    take_turn(meeting);
    station_publish_digest(&meeting->station);

    status = send_metadata(meeting);
    double deadline = seconds_now() + turn_limit_s(plan);
    while (status == KVF_OK && !station_sees_digest(&meeting->station, LISTENER)) {
        pause_ms(4 * POLL_MS);
        status = seconds_now() < deadline ? fetch(meeting) : KVF_IN_PROGRESS;
    }
    if (status != KVF_OK) {
        report_desertion(status == KVF_IN_PROGRESS ? "it took too long" : kvf_last_error());
        return;
    }
    read_digest(meeting);
    kvf_exchange_invalidate(meeting->exchange, plan->host, plan->port);
    conclude(meeting);
}

/* ---- The listener ---- */

static bool caller_is_here(const struct station *station)
{
    return station_find_arena(station, CALLER) != 0;
}

static bool caller_has_left(const struct station *station)
{
    return !caller_is_here(station);
}

static bool caller_has_finished(const struct station *station)
{
    return station_sees_digest(station, CALLER);
}

static bool await(const struct station *station, bool (*event)(const struct station *),
                  double limit_s)
{
    for (double deadline = seconds_now() + limit_s; !event(station); pause_ms(POLL_MS)) {
        if (seconds_now() > deadline)
            return false;
    }
    return true;
}

static void receive_call(struct meeting *meeting)
{
    const struct plan *plan = meeting->plan;
    const struct station *station = &meeting->station;
    int port = kvf_exchange_port(meeting->exchange);
    report(NOTE, "listening on port %d, for %d s", port, plan->wait_s);
    if (plan->host || is_set("KVFERRY_LISTEN_ADDRESS") || is_set("KVFERRY_SECRET"))
        advise("On the other host, run `kvferry doctor --connect THIS_HOST --port %d`", port);
    else
        advise("Other hosts will be refused. To let one in, start again with --bind and an address "
               "of this host, or with the same KVFERRY_SECRET on both");
    if (!await(station, caller_is_here, plan->wait_s)) {
        report(FAILURE, "no doctor got through within %d s", plan->wait_s);
        advise("If one tried, its report says why");
        return;
    }
    report_secret();
    if (!await(station, caller_has_finished, turn_limit_s(plan))) {
        report_desertion("it took too long");
        return;
    }
    take_turn(meeting);
    /* The caller may leave once it has ours. */
    read_digest(meeting);
    station_publish_digest(station);
    conclude(meeting);
    await(station, caller_has_left, trial_limit_s(plan->timeout_s));
}

static void meet(const void *argument)
{
    const struct plan *plan = argument;
    static struct meeting meeting;
    meeting.plan = plan;
    meeting.peer = plan->listens ? CALLER : LISTENER;
    if (!station_open(&meeting.station, plan->listens ? LISTENER : CALLER, plan->backends,
                      plan->has_gpu, plan->timeout_s))
        return;
    describe_this_host(meeting.station.arena->card, plan->listens ? NULL : plan->host);

    struct kvf_exchange_opts opts = {.size = sizeof opts,
                                     .fetch_timeout_ms = (uint32_t)plan->wait_s * 1000};
    if (plan->listens) {
        opts.flags = KVF_EXCHANGE_LISTEN;
        opts.listen_address = plan->host;
        opts.listen_port = plan->port;
    }
    if (kvf_exchange_create(meeting.station.agent, &opts, &meeting.exchange) != KVF_OK) {
        report(FAILURE, "%s", kvf_last_error());
        if (plan->listens)
            advise("Choose a free --port, and an address of this host in --bind");
        return;
    }
    if (plan->listens)
        receive_call(&meeting);
    else
        call(&meeting);
    /* It lets the listener finish its answer. */
    kvf_exchange_destroy(meeting.exchange);
}

void try_other_host(const struct plan *plan)
{
    isolate("the trial between the hosts", 2.0 * plan->wait_s + 3 * turn_limit_s(plan), meet, plan);
}
