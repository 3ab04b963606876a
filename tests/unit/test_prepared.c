/* Prepared lists, against an array of their blocks. A request to oneself shows where an index
 * leads. */
#include "support/testing.h"

#define POOL (64 * KIB)
#define MAX_RUNS 24
#define MAX_BLOCKS (MAX_RUNS * 200)

static kvf_agent *agent;
static unsigned char pool[POOL], landing[256];
static bool registered[POOL];

struct model {
    struct kvf_strided_desc runs[MAX_RUNS];
    struct kvf_desc blocks[MAX_BLOCKS];
    size_t run_count, block_count;
};

/* Adjacent and overlapping regions. With gaps, also a few bytes that none covers. */
static void open_agent(uint64_t *seed, bool gaps)
{
    agent = make_threadless_tcp_agent("self");
    register_block(agent, landing, sizeof landing);
    memset(registered, 0, sizeof registered);
    for (size_t at = 0; at < POOL;) {
        size_t length = min_u64(1 + random_below(seed, 4 * KIB), POOL - at);
        size_t overlap = random_below(seed, 2) ? random_below(seed, min_u64(at, 300) + 1) : 0;
        register_block(agent, pool + at - overlap, length + overlap);
        memset(registered + at - overlap, true, length + overlap);
        at += length + (gaps && random_below(seed, 8) == 0);
    }
}

static void make_model(struct model *model, uint64_t *seed)
{
    model->run_count = 1 + random_below(seed, 1 + random_below(seed, MAX_RUNS));
    model->block_count = 0;
    for (size_t i = 0; i < model->run_count; i++) {
        struct kvf_strided_desc run = {.length = random_below(seed, 6) * 40};
        run.count = 1 + random_below(seed, random_below(seed, 3) ? 3 : 200);
        run.stride = random_below(seed, 3) ? random_below(seed, 4) * 80 : run.length;
        run.address = (uintptr_t)pool + random_below(seed, POOL - run.count * run.stride - 200);
        model->runs[i] = run;
        for (size_t block = 0; block < run.count; block++)
            model->blocks[model->block_count++] =
                (struct kvf_desc){run.address + block * run.stride, run.length, 0};
    }
}

/* The number of blocks when there is none. */
static size_t first_unregistered(const struct model *model)
{
    size_t i = 0;
    while (i < model->block_count &&
           !memchr(registered + (model->blocks[i].address - (uintptr_t)pool), false,
                   model->blocks[i].length))
        i++;
    return i;
}

static kvf_status prepare(const struct model *model, bool strided, kvf_list **list_out)
{
    return strided ? kvf_list_prepare_strided(agent, "self", KVF_MEM_DRAM, model->runs,
                                              model->run_count, list_out)
                   : kvf_list_prepare(agent, "self", KVF_MEM_DRAM, model->blocks,
                                      model->block_count, list_out);
}

static void expect_block(const kvf_list *list, int64_t index, struct kvf_desc block)
{
    struct kvf_desc here = block_at(landing, block.length);
    kvf_list *local = NULL;
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_list_prepare(agent, NULL, KVF_MEM_DRAM, &here, 1, &local));
    expect_ok(kvf_xfer_pick(KVF_READ, local, (int64_t[]){0}, list, &index, 1, NULL, &xfer));
    expect_ok(run_xfer(xfer));
    assert_true(memcmp(landing, (const void *)(uintptr_t)block.address, block.length) == 0);
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_list_destroy(local);
}

static void every_index_leads_to_its_block(void **state)
{
    (void)state;
    static struct model model;
    fill_random(pool, POOL, 1);
    for (uint64_t round = 0, seed = 1; round < 100; round++) {
        open_agent(&seed, false);
        make_model(&model, &seed);
        kvf_list *list = NULL;
        expect_ok(prepare(&model, round % 2, &list));
        assert_int_equal(kvf_list_length(list), model.block_count);
        for (size_t i = 0; i < model.block_count; i++)
            expect_block(list, (int64_t)i, model.blocks[i]);
        kvf_list_destroy(list);
        kvf_agent_destroy(agent);
    }
}

static void the_first_block_on_a_gap_is_the_one_that_is_named(void **state)
{
    (void)state;
    static struct model model;
    size_t refused = 0;
    for (uint64_t round = 0, seed = 2; round < 600; round++) {
        open_agent(&seed, true);
        make_model(&model, &seed);
        size_t culprit = first_unregistered(&model);
        char naming[64];
        snprintf(naming, sizeof naming, "descriptor %zu of", culprit);
        kvf_list *list = NULL;
        if (culprit == model.block_count)
            expect_ok(prepare(&model, round % 2, &list));
        else
            expect_error(prepare(&model, round % 2, &list), KVF_ERR_NOT_FOUND, naming);
        refused += !list;
        kvf_list_destroy(list);
        kvf_agent_destroy(agent);
    }
    assert_in_range(refused, 60, 540);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_index_leads_to_its_block),
        cmocka_unit_test(the_first_block_on_a_gap_is_the_one_that_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
