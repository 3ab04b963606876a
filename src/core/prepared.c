#include "core/prepared.h"

#include "core/descriptor.h"

#include <stdlib.h>

static kvf_status append_run(kvf_list *list, struct kvf_strided_desc desc)
{
    if (list->run_count + 2 > list->run_capacity) {
        size_t capacity = max_u64(2 * list->run_capacity, 4);
        struct run *runs = reallocarray(list->runs, capacity, sizeof *runs);
        if (!runs)
            return FAIL_NO_MEMORY("a prepared list");
        list->runs = runs;
        list->run_capacity = capacity;
    }
    if (desc.count > INT64_MAX - list->length)
        return KVF_FAIL(KVF_ERR_LIMIT, "a prepared list has too many blocks to count");
    list->runs[list->run_count++] =
        (struct run){list->length, desc.address, desc.length, desc.device, desc.stride};
    list->length += desc.count;
    list->runs[list->run_count].first = list->length;
    return KVF_OK;
}

static kvf_status add_plain(kvf_list *list, const void *input, size_t count)
{
    const struct kvf_desc *descs = input;
    kvf_status status = KVF_OK;
    for (size_t start = 0, end; !status && start < count; start = end) {
        const struct kvf_desc first = descs[start];
        uint64_t stride = 0;
        if (start + 1 < count && descs[start + 1].address > first.address)
            stride = descs[start + 1].address - first.address;
        uint64_t expected = first.address;
        for (end = start + 1; end < count && !__builtin_add_overflow(expected, stride, &expected);
             end++) {
            if ((descs[end].address ^ expected) | (descs[end].length ^ first.length) |
                (descs[end].device ^ first.device))
                break;
        }
        status = append_run(list, (struct kvf_strided_desc){first.address, first.length,
                                                            first.device, stride, end - start});
    }
    return status;
}

static kvf_status add_strided(kvf_list *list, const void *input, size_t count)
{
    const struct kvf_strided_desc *descs = input;
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < count; i++) {
        uint64_t last;
        if (!descs[i].count)
            return KVF_FAIL(KVF_ERR_INVALID, "strided descriptor %zu has a count of zero", i);
        if (descs[i].length &&
            (__builtin_mul_overflow(descs[i].count - 1, descs[i].stride, &last) ||
             __builtin_add_overflow(last, descs[i].address, &last)))
            return KVF_FAIL(KVF_ERR_INVALID,
                            "strided descriptor %zu " DESC_FORMAT " overflows the address space", i,
                            DESC_FIELDS(descs[i]));
        status = append_run(list, descs[i]);
    }
    return status;
}

/* Looks at one block in each region that the run passes through. */
static kvf_status check_run(struct coverage *coverage, const struct run *run)
{
    uint64_t count = run->length ? run[1].first - run->first : 0;
    for (uint64_t i = 0; i < count; i++) {
        struct kvf_desc block = {run->address + i * run->stride, run->length, run->device};
        kvf_status status = coverage_check(coverage, block, run->first + i);
        if (status || !run->stride)
            return status;
        if (region_holds(coverage->hint, block.device, block.address))
            i += (coverage->hint->end - block.address - block.length) / run->stride;
    }
    return KVF_OK;
}

static kvf_status check_runs(kvf_list *list)
{
    struct region_map *map = list->peer ? list->peer->shared.regions : &list->agent->shared.regions;
    struct coverage coverage = {map,        list->peer ? list->peer->shared.name : NULL,
                                list->type, (list->peer ? list->peer : list->agent->self)->backends,
                                UINT64_MAX, NULL};
    kvf_status status = KVF_OK;
    pthread_rwlock_rdlock(&map->lock);
    list->removals = atomic_load(&map->removals);
    list->last_stamp = atomic_load(&map->insertions);
    for (size_t i = 0; !status && i < list->run_count; i++)
        status = check_run(&coverage, &list->runs[i]);
    pthread_rwlock_unlock(&map->lock);
    list->backends = coverage.backends;
    return status;
}

static kvf_status index_runs(kvf_list *list)
{
    if (list->run_count <= 1)
        return KVF_OK;
    while (list->length >> list->shift > 2 * list->run_count)
        list->shift++;
    size_t entries = ((list->length - 1) >> list->shift) + 2;
    list->run_of = calloc(entries, sizeof *list->run_of);
    if (!list->run_of)
        return FAIL_NO_MEMORY("a prepared list");
    for (size_t entry = 0, run = 0; entry < entries; entry++) {
        while (run + 1 < list->run_count && list->runs[run + 1].first <= entry << list->shift)
            run++;
        list->run_of[entry] = run;
    }
    return KVF_OK;
}

static kvf_status prepare(kvf_agent *agent, const char *peer, kvf_mem_type type, const void *descs,
                          size_t count, kvf_status (*add)(kvf_list *, const void *, size_t),
                          kvf_list **list_out)
{
    if (!list_out)
        return FAIL_NULL(list_out);
    kvf_status status = count && !descs ? FAIL_NULL(descs) : check_mem_type(type);
    if (!status)
        status = agent_check_open(agent);
    if (status)
        return status;
    kvf_list *list = calloc(1, sizeof *list);
    if (!list)
        return FAIL_NO_MEMORY("a prepared list");
    agent_hold(agent);
    list->agent = agent;
    list->type = type;

    if (peer)
        status = agent_hold_peer(agent, peer, &list->peer);
    if (!status)
        status = add(list, descs, count);
    if (!status)
        status = check_runs(list);
    if (!status)
        status = index_runs(list);
    if (status) {
        kvf_list_destroy(list);
        return agent_result(agent, status);
    }
    *list_out = list;
    return KVF_OK;
}

kvf_status kvf_list_prepare(kvf_agent *agent, const char *peer, kvf_mem_type type,
                            const struct kvf_desc *descs, size_t count, kvf_list **list_out)
{
    return prepare(agent, peer, type, descs, count, add_plain, list_out);
}

kvf_status kvf_list_prepare_strided(kvf_agent *agent, const char *peer, kvf_mem_type type,
                                    const struct kvf_strided_desc *descs, size_t count,
                                    kvf_list **list_out)
{
    return prepare(agent, peer, type, descs, count, add_strided, list_out);
}

uint64_t kvf_list_length(const kvf_list *list)
{
    return list ? list->length : 0;
}

void kvf_list_destroy(kvf_list *list)
{
    if (!list)
        return;
    if (list->peer)
        peer_drop(list->peer);
    agent_drop(list->agent);
    free(list->run_of);
    free(list->runs);
    free(list);
}
