#include "doctor/route_test.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "doctor/isolate.h"
#include "doctor/link_speed.h"
#include "fail.h"
#include "gpu.h"

#define BLOCK_BYTES ((size_t)32 << 10)
#define LATENCY_BYTES ((size_t)4 << 10)
#define SMALL_BYTES ((size_t)512)           /* with its headers, it fits any network's packet */
#define SUSTAINED_BYTES ((size_t)512 << 10) /* so long that a wait for a core hardly counts */
#define MAX_SAMPLES 201
#define RTT_ROUNDS 8
#define SAMPLING_S 0.05
#define LONG_ENOUGH_S 0.25
#define SECOND_LOOK_S 1.0
#define ROUND_TRIPS_ALLOWED 10 /* for a request to open its windows */

struct run {
    const struct route_test *test;
    unsigned char *pattern, *arrived;
    uint64_t seed;
    size_t passed_bytes, tried_bytes;
    kvf_status status;
    bool is_damaged;
    char error[768];
    struct kvf_xfer_info info; /* of the latest request */
    double best_s, mean_s;     /* of the times in the latest repeat() */
    struct link_marks marks;
};

double route_test_limit_s(int timeout_s)
{
    return 4.0 * timeout_s + 5;
}

/* The stall timeout comes first, and has the better explanation. */
static kvf_status complete(const struct route_test *test, kvf_xfer *xfer)
{
    kvf_status status = kvf_xfer_post(xfer);
    if (status == KVF_IN_PROGRESS)
        status = kvf_xfer_wait(xfer, test->endpoint->timeout_s * INT64_C(2000));
    return status;
}

/* Blocks are shuffled at the peer, as those of a paged cache are. Sizes are powers of two. */
static kvf_status create(const struct route_test *test, kvf_op op, size_t bytes,
                         kvf_xfer **xfer_out)
{
    const struct test_endpoint *endpoint = test->endpoint;
    bool on_gpu = test->gpu_inbox;
    uint64_t ours = on_gpu ? endpoint->gpu_own : (uintptr_t)endpoint->arena->own;
    uint64_t theirs = on_gpu ? test->gpu_inbox : test->arena + offsetof(struct arena, inbox);
    size_t block = bytes < BLOCK_BYTES ? bytes : BLOCK_BYTES;
    size_t count = bytes / block;
    struct kvf_desc local[TEST_BYTES / BLOCK_BYTES];
    struct kvf_desc remote[TEST_BYTES / BLOCK_BYTES];
    for (size_t i = 0; i < count; i++) {
        local[i] = (struct kvf_desc){ours + i * block, block, 0};
        remote[i] = (struct kvf_desc){theirs + i * 91 % count * block, block, 0};
    }
    kvf_mem_type type = on_gpu ? KVF_MEM_VRAM : KVF_MEM_DRAM;
    struct kvf_xfer_opts opts = {.size = sizeof opts, .backends = test->backend};
    return kvf_xfer_create(endpoint->agent, op, type, local, test->peer, type, remote, count, &opts,
                           xfer_out);
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Repeats one request for about that long, and returns the median of its times. */
static double repeat(struct run *run, kvf_op op, size_t bytes, double duration_s)
{
    if (run->status != KVF_OK)
        return 0;
    double times[MAX_SAMPLES] = {0};
    size_t count = 0;
    kvf_xfer *xfer = NULL;
    run->tried_bytes = bytes;
    run->status = create(run->test, op, bytes, &xfer);
    for (double end = seconds_now() + duration_s;
         run->status == KVF_OK && count < MAX_SAMPLES && (!count || seconds_now() < end);) {
        double start = seconds_now();
        run->status = complete(run->test, xfer);
        times[count++] = seconds_now() - start;
    }
    if (run->status == KVF_OK)
        kvf_xfer_describe(xfer, &run->info);
    else
        snprintf(run->error, sizeof run->error, "%s",
                 run->status == KVF_IN_PROGRESS ? "it moves, but too slowly" : kvf_last_error());
    kvf_xfer_destroy(xfer);
    qsort(times, count, sizeof *times, compare_times);
    run->best_s = times[0];
    run->mean_s = 0;
    for (size_t i = 0; i < count; i++)
        run->mean_s += times[i] / (double)count;
    return times[count / 2];
}

static void load(const struct run *run, const unsigned char *bytes, size_t count)
{
    const struct test_endpoint *endpoint = run->test->endpoint;
    if (run->test->gpu_inbox)
        gpu_upload(endpoint->gpu_own, bytes, count);
    else
        memcpy(endpoint->arena->own, bytes, count);
}

struct times {
    double write_s, read_s;
    double best_s[2]; /* by kvf_op */
};

/* Writes bytes that the peer has never held, wipes ours, and reads them back. */
static struct times round_trip(struct run *run, size_t bytes, double duration_s)
{
    for (size_t at = 0; at < bytes; at += sizeof run->seed) {
        run->seed = run->seed * UINT64_C(6364136223846793005) + 1;
        memcpy(run->pattern + at, &run->seed, sizeof run->seed);
    }
    struct times times;
    load(run, run->pattern, bytes);
    times.write_s = repeat(run, KVF_WRITE, bytes, duration_s);
    times.best_s[KVF_WRITE] = run->best_s;
    memset(run->arrived, 0, bytes);
    load(run, run->arrived, bytes);
    times.read_s = repeat(run, KVF_READ, bytes, duration_s);
    times.best_s[KVF_READ] = run->best_s;
    if (run->status != KVF_OK)
        return times;

    const struct test_endpoint *endpoint = run->test->endpoint;
    if (run->test->gpu_inbox)
        gpu_download(run->arrived, endpoint->gpu_own, bytes);
    else
        memcpy(run->arrived, endpoint->arena->own, bytes);
    run->is_damaged = memcmp(run->arrived, run->pattern, bytes) != 0;
    if (run->is_damaged)
        run->status = KVF_ERR_MISMATCH;
    else
        run->passed_bytes = bytes;
    return times;
}

static void advise_on_connecting(const char *backend)
{
    if (strcmp(backend, "TCP") == 0)
        advise("Let TCP through to the peer's ephemeral ports, and name interfaces that reach each "
               "other in KVFERRY_TCP_INTERFACES");
    else if (strcmp(backend, "SPRAY") == 0)
        advise("Let UDP through both ways, on all ephemeral ports, and check "
               "KVFERRY_SPRAY_INTERFACES. If NICs cannot reach each other, set "
               "KVFERRY_SPRAY_WIRE=udp");
    else if (strcmp(backend, "LIBFABRIC") == 0)
        advise("Use the same libfabric on both hosts. On EFA, put both in one availability zone, "
               "and in a security group that allows all traffic to and from itself. Otherwise let "
               "the provider's ports through both ways");
    else if (strcmp(backend, "UCX") == 0)
        advise("Name devices that reach each other in UCX_NET_DEVICES, on both hosts. Without "
               "RDMA, let TCP through to the peer; KVFERRY_PORT_RANGE narrows its ports");
    else
        advise("Check the backend's options, and the firewall");
}

static void report_failure(const struct run *run)
{
    const struct route_test *test = run->test;
    if (run->is_damaged) {
        report(FAILURE, "%s: %zu bytes were written, and came back changed", test->title,
               run->tried_bytes);
        advise("Do not use this route. Suspect the memory, or a NIC's offloads or firmware");
    } else if (run->status == KVF_ERR_NOT_FOUND) {
        report(WARNING, "%s: %s", test->title, run->error);
        advise("The peer lacks this backend, or could not start it");
    } else if (!run->passed_bytes) {
        report(FAILURE, "%s: %s", test->title, run->error);
        advise_on_connecting(test->backend);
    } else {
        report(FAILURE, "%s: %zu bytes pass, but %zu do not: %s", test->title, run->passed_bytes,
               run->tried_bytes, run->error);
        if (run->passed_bytes < run->tried_bytes && run->tried_bytes <= BLOCK_BYTES)
            advise("Something drops large packets. Give both hosts an MTU that every switch "
                   "between them carries; `ping -M do -s SIZE` finds it");
        else
            advise("The link is lossy or overloaded, or the peer has gone. Look for drops in "
                   "`ip -s link` and on the switches");
    }
}

/* The backend has logged the cause and its cure while registering, if it knows them. */
static void report_staging(const struct run *run)
{
    findings_take_log();
    report(FAILURE, "%s: this host has RDMA, but its GPU memory is staged (%s)", run->test->title,
           run->info.route_reason);
    const char *cure = findings_text_after("between hosts it is staged: ");
    if (cure)
        advise("%.*s", (int)strcspn(cure, "\n"), cure);
    else
        advise("Remove the cause that stands in brackets, and leave KVFERRY_UCX_DIRECT_THRESHOLD "
               "above 0");
}

/* One retransmission can outlast a whole round of samples, and would excuse any crawl. */
static double least_rtt_s(struct run *run)
{
    double least_s = INFINITY;
    for (int round = 0; round < RTT_ROUNDS; round++) {
        repeat(run, KVF_READ, SMALL_BYTES, SAMPLING_S / RTT_ROUNDS);
        least_s = run->best_s < least_s ? run->best_s : least_s;
    }
    return least_s;
}

static struct link find_link(const struct run *run)
{
    char theirs[HOST_INFO_BYTES];
    bool crosses_network =
        run->status == KVF_OK && run->test->is_between_hosts &&
        (run->info.route == KVF_ROUTE_RELAY || run->info.route == KVF_ROUTE_DIRECT) &&
        route_test_read_text(run->test, offsetof(struct arena, host_info), theirs, sizeof theirs);
    return link_find(run->info.route_reason, &run->marks, crosses_network ? theirs : NULL);
}

/* The best request is held to the link's speed, and a slow route gets more tries, since the host
 * may have been busy for a moment. Under loss a short request can be lucky, so where the figures
 * leave doubt, a mean replaces them. After `true`, run->info is of a request in the slow direction.
 */
static bool is_too_slow(struct run *run, const struct link *link, double rtt_s, struct times *bulk)
{
    double allowance_s = ROUND_TRIPS_ALLOWED * rtt_s;
    double limit_s = (double)run->passed_bytes / link_least_bytes_per_s(link) + allowance_s;
    size_t bytes = run->passed_bytes > SUSTAINED_BYTES ? run->passed_bytes : SUSTAINED_BYTES;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        run->best_s = bulk->best_s[op];
        double end = seconds_now() + SECOND_LOOK_S;
        while (run->status == KVF_OK && run->best_s > limit_s && seconds_now() < end)
            repeat(run, op, run->passed_bytes, SAMPLING_S);
        if (run->best_s > limit_s)
            return true;

        double *shown_s = op == KVF_READ ? &bulk->read_s : &bulk->write_s;
        if (bytes > SUSTAINED_BYTES && *shown_s <= limit_s)
            continue;
        repeat(run, op, bytes, SECOND_LOOK_S);
        *shown_s = run->mean_s * (double)run->passed_bytes / (double)bytes;
        if (run->mean_s > (double)bytes / link_least_mean_bytes_per_s(link) + allowance_s)
            return true;
    }
    return false;
}

static void advise_on_speed(const struct link *link, const struct kvf_xfer_info *slow_request)
{
    if (strcmp(slow_request->bottleneck_kind, "none") != 0)
        advise("%s", slow_request->bottleneck);
    if (link_is_slow_itself(link))
        advise("The link itself is too slow for a cache. Check what its ends negotiated, with "
               "`ethtool`, or name a faster interface");
    else if (*link->name)
        advise("Look for a rate limit in `tc qdisc`, for drops in `ip -s link` and on the "
               "switches, for a slower hop between the hosts, and for other load on both");
    else
        advise("Look for other load on the host, a CPU quota, swapping, and a rate limit in `tc "
               "qdisc`");
}

static void report_success(const struct run *run, double latency_s, struct times bulk,
                           const struct link *link, const struct kvf_xfer_info *slow_request)
{
    const struct route_test *test = run->test;
    kvf_route route = run->info.route;
    bool is_fallback = test->expected != KVF_ROUTE_NONE && route != test->expected;
    double read = (double)run->passed_bytes / bulk.read_s;
    double write = (double)run->passed_bytes / bulk.write_s;
    char share[256] = "";
    if (link->bytes_per_s > 0)
        snprintf(share, sizeof share, "; %.1f%% of the %g Gbit/s of %s",
                 100 * (read < write ? read : write) / link->bytes_per_s,
                 link->bytes_per_s * 8 / 1e9, link->name);
    else if (*link->name)
        snprintf(share, sizeof share, "; %s tells no speed", link->name);
    report(is_fallback || slow_request ? WARNING : FINE,
           "%s: %s, %.1f us, READ %.0f MB/s, WRITE %.0f MB/s (%s)%s%s", test->title,
           kvf_route_name(route), latency_s * 1e6, read / 1e6, write / 1e6, run->info.route_reason,
           share, slow_request ? "; that is too slow" : "");
    if (is_fallback)
        advise("The route could be %s. Remove the cause that stands in brackets",
               kvf_route_name(test->expected));
    if (slow_request)
        advise_on_speed(link, slow_request);
}

struct outcome route_test_run(const struct route_test *test)
{
    struct run run = {.test = test,
                      .pattern = allocate(TEST_BYTES, 1),
                      .arrived = allocate(TEST_BYTES, 1),
                      .seed = (uint64_t)(seconds_now() * 1e9),
                      .info.size = sizeof run.info};
    link_marks_take(&run.marks);
    /* Sizes grow, to tell a closed route from one that drops large packets, and to spare a slow
     * link. The first also connects, so its time says nothing. */
    round_trip(&run, SMALL_BYTES, 0);
    for (size_t bytes = 4 * SMALL_BYTES; run.status == KVF_OK && bytes <= TEST_BYTES; bytes *= 4) {
        struct times times = round_trip(&run, bytes, 0);
        if (bytes >= BLOCK_BYTES && times.read_s + times.write_s > LONG_ENOUGH_S)
            break;
    }
    double rtt_s = least_rtt_s(&run);
    double latency_s = repeat(&run, KVF_READ, LATENCY_BYTES, SAMPLING_S);
    struct times bulk = round_trip(&run, run.passed_bytes, SAMPLING_S);
    struct link link = find_link(&run);
    bool is_slow = run.status == KVF_OK && is_too_slow(&run, &link, rtt_s, &bulk);

    struct outcome outcome = {.connected = run.passed_bytes > 0, .route = run.info.route};
    if (run.status == KVF_OK && test->expected == KVF_ROUTE_DIRECT &&
        run.info.route != KVF_ROUTE_DIRECT) {
        report_staging(&run);
    } else if (run.status == KVF_OK) {
        report_success(&run, latency_s, bulk, &link, is_slow ? &run.info : NULL);
        outcome.bytes_per_s =
            (double)run.passed_bytes / (bulk.read_s > bulk.write_s ? bulk.read_s : bulk.write_s);
    } else {
        report_failure(&run);
    }
    findings_take_log();
    free(run.pattern);
    free(run.arrived);
    return outcome;
}

/* In small pieces, so that it also works where large packets are lost. */
bool route_test_read_text(const struct route_test *test, size_t offset, char *text, size_t capacity)
{
    unsigned char *landing = test->endpoint->arena->own;
    struct kvf_xfer_opts opts = {.size = sizeof opts, .backends = test->backend};
    for (size_t at = 0; at + SMALL_BYTES <= capacity; at += SMALL_BYTES) {
        struct kvf_desc local = {(uintptr_t)landing, SMALL_BYTES, 0};
        struct kvf_desc remote = {test->arena + offset + at, SMALL_BYTES, 0};
        kvf_xfer *xfer = NULL;
        bool arrived =
            kvf_xfer_create(test->endpoint->agent, KVF_READ, KVF_MEM_DRAM, &local, test->peer,
                            KVF_MEM_DRAM, &remote, 1, &opts, &xfer) == KVF_OK &&
            complete(test, xfer) == KVF_OK;
        kvf_xfer_destroy(xfer);
        if (!arrived)
            return false;
        memcpy(text + at, landing, SMALL_BYTES);
        if (memchr(text + at, '\0', SMALL_BYTES))
            break;
    }
    text[capacity - 1] = '\0';
    return true;
}

uint64_t route_test_gpu_inbox(const struct route_test *test, const char *host_info)
{
    char address[24];
    bool both_have_one = test->endpoint->gpu_own &&
                         host_info_find(host_info, "gpu_inbox", 0, address, sizeof address);
    return both_have_one ? strtoull(address, NULL, 10) : 0;
}
