/* Times one kind of transfer of shuffled blocks between two processes, checks every byte, and
 * prints each figure as a line of JSON, speeds in GB/s. suite.py runs it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "baseline.h"
#include "load.h"
#include "pair.h"

#define USAGE                                                                                      \
    "usage: gpu_transfer BACKEND READ|WRITE LOCAL REMOTE MIB [baselines | beside CUBLAS]\n"        \
    "LOCAL and REMOTE are vram, pinned or pageable"
#define MAX_MIB 65536

static enum memory parse_memory(const char *text)
{
    static const char *const names[] = {
        [VRAM] = "vram", [PINNED] = "pinned", [PAGEABLE] = "pageable"};
    for (enum memory memory = VRAM; memory <= PAGEABLE; memory++) {
        if (strcmp(text, names[memory]) == 0)
            return memory;
    }
    fail("'%s' is not vram, pinned or pageable", text);
}

static struct plan parse_plan(char **words)
{
    if (strcmp(words[1], "READ") != 0 && strcmp(words[1], "WRITE") != 0)
        fail("'%s' is not READ or WRITE", words[1]);
    char *end;
    long mib = strtol(words[4], &end, 10);
    if (*end || mib < 1 || mib > MAX_MIB)
        fail("'%s' is not a number of MiB from 1 to %d", words[4], MAX_MIB);
    return (struct plan){
        .backend = words[0],
        .op = strcmp(words[1], "READ") == 0 ? KVF_READ : KVF_WRITE,
        .local = parse_memory(words[2]),
        .remote = parse_memory(words[3]),
        .blocks = ((size_t)mib << 20) / BLOCK_BYTES,
    };
}

static void print_speed(const char *name, const struct plan *plan, double seconds)
{
    printf("{\"%s\": %g}\n", name, (double)(plan->blocks * BLOCK_BYTES) / seconds / 1e9);
}

/* The first request connects and maps. Its bytes are wiped, so that only later ones can pass. */
static kvf_route warm_up(struct pair *pair)
{
    kvf_xfer *xfer = pair_request(pair);
    post_and_poll(xfer);
    struct kvf_xfer_info info = {.size = sizeof info};
    require(kvf_xfer_describe(xfer, &info), "describe a request");
    require(kvf_xfer_destroy(xfer), "destroy a request");
    pair_clear(pair);
    return info.route;
}

static void measure_transfers(struct pair *pair)
{
    double from_post[TIMED_RUNS];
    double from_making[TIMED_RUNS];
    for (int run = 0; run < TIMED_RUNS; run++) {
        double start = now_seconds();
        kvf_xfer *xfer = pair_request(pair);
        double made = now_seconds();
        post_and_poll(xfer);
        double end = now_seconds();
        require(kvf_xfer_destroy(xfer), "destroy a request");
        from_post[run] = end - made;
        from_making[run] = end - start;
    }
    pair_verify(pair);
    print_speed("transfer", pair->plan, median(from_post));
    print_speed("with_making", pair->plan, median(from_making));
}

/* Host memory is always pinned here, which is the best that the driver can do. */
static void measure_baselines(const struct plan *plan)
{
    enum memory local = plan->local == VRAM ? VRAM : PINNED;
    enum memory remote = plan->remote == VRAM ? VRAM : PINNED;
    struct baseline baseline = plan->op == KVF_READ ? baseline_measure(remote, local, plan->blocks)
                                                    : baseline_measure(local, remote, plan->blocks);
    print_speed("contiguous", plan, baseline.contiguous);
    print_speed("each_block", plan, baseline.each_block);
}

static double time_load_alone(void)
{
    load_start();
    return load_finish();
}

/* The load runs alone before and after, because a GPU's clock drifts as it heats. */
static void measure_beside_load(struct pair *pair, const char *cublas)
{
    load_open(cublas);
    pair_clear(pair);
    kvf_xfer *xfer = pair_request(pair);
    time_load_alone();
    double before = time_load_alone();

    int transfers = 0;
    load_start();
    double start = now_seconds();
    do {
        post_and_poll(xfer);
        transfers++;
    } while (load_is_running());
    double seconds_each = (now_seconds() - start) / transfers;
    double together = load_finish();
    double after = time_load_alone();

    require(kvf_xfer_destroy(xfer), "destroy a request");
    pair_verify(pair);
    load_close();
    print_speed("beside_load", pair->plan, seconds_each);
    printf("{\"slowdown\": %g}\n", together / ((before + after) / 2));
}

int main(int argc, char **argv)
{
    bool wants_baselines = argc == 7 && strcmp(argv[6], "baselines") == 0;
    bool wants_load = argc == 8 && strcmp(argv[6], "beside") == 0;
    if (argc != 6 && !wants_baselines && !wants_load)
        fail(USAGE);
    struct plan plan = parse_plan(argv + 1);

    struct pair pair = pair_open(&plan);
    printf("{\"route\": \"%s\"}\n", kvf_route_name(warm_up(&pair)));
    measure_transfers(&pair);
    if (wants_load)
        measure_beside_load(&pair, argv[7]);
    pair_close(&pair);
    if (wants_baselines)
        measure_baselines(&plan);
    return 0;
}
