#include "bench/side.h"

#include <inttypes.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "gpu.h"

/* Returns whether there is a GPU. A host whose own side has none need not have one. */
static bool start_gpu(const struct flags *flags, enum role role)
{
    if (!flags_name_vram(flags))
        return false;
    const char *unavailable = gpu_start_cuda_or_hip();
    if (unavailable && (flags->types[role] == KVF_MEM_VRAM || flags->runtime == OWN_PROCESSES))
        refuse("cannot use --%s_seg_type VRAM: %s",
               role_name(flags->types[role] == KVF_MEM_VRAM ? role : !role), unavailable);
    return !unavailable;
}

static const char *device_option(const char *backend, const char *device)
{
    if (strcasecmp(backend, "SPRAY") != 0 && strcasecmp(backend, "UCCL") != 0 &&
        strcasecmp(backend, "LIBFABRIC") != 0)
        return strcasecmp(backend, "TCP") == 0 ? "interfaces" : "device_list";
    char first[IF_NAMESIZE + 1];
    snprintf(first, sizeof first, "%.*s", (int)strcspn(device, ","), device);
    return if_nametoindex(first) ? "interfaces" : "devices";
}

static void add_backend(kvf_agent *agent, struct flags *flags, uint64_t first_flow)
{
    /* A process with one flow takes that flow's device from the list. Others take all of it. */
    const char *device = flags->device_list;
    size_t length = strlen(device);
    if (flags->has_process_per_device && flags->has_device_per_pair) {
        for (uint64_t i = 0; i < first_flow; i++)
            device += strcspn(device, ",") + 1;
        length = strcspn(device, ",");
    }
    char *chosen = memcpy(allocate(length + 1, 1), device, length);
    if (strcmp(chosen, "all") != 0)
        flags_add_param(flags, device_option(flags->backend, chosen), chosen);
    if (kvf_agent_add_backend(agent, flags->backend, flags->params, flags->param_count) != KVF_OK)
        refuse("cannot use --backend %s: %s", flags->backend, kvf_last_error());
    free(chosen);
}

void side_open(struct side *side, struct flags *flags, const struct group *group)
{
    uint64_t rank = group ? group->rank : 0;
    enum role role = role_of(flags, rank);
    *side = (struct side){
        .flags = flags, .group = group, .role = role, .flow_count = flows_per_process(flags, role)};
    bool has_gpu = start_gpu(flags, role);

    char name[32];
    if (process_count(flags, role) == 1)
        snprintf(name, sizeof name, "%s", role_name(role));
    else
        snprintf(name, sizeof name, "%s-%" PRIu64, role_name(role), rank);
    struct kvf_agent_opts opts = {.size = sizeof opts,
                                  .flags = KVF_AGENT_NO_BACKENDS |
                                           (flags->enable_pt ? 0 : KVF_AGENT_NO_THREADS) |
                                           (flags->has_own_params ? 0 : KVF_AGENT_CLAMP_OPTIONS)};
    require(kvf_agent_create(name, &opts, &side->agent), "create an agent");
    add_backend(side->agent, flags, first_flow_of(flags, rank));

    for (uint64_t i = 0; i < side->flow_count; i++) {
        struct buffer *buffer = &side->buffers[i];
        *buffer = buffer_create(flags, role, first_flow_of(flags, rank) + i, has_gpu);
        if (role == TARGET || !flags->reregister_mem)
            require(kvf_memory_register(side->agent, buffer->type, &buffer->region, 1, NULL),
                    "register the buffer");
    }
}

void side_close(struct side *side)
{
    kvf_agent_destroy(side->agent);
    for (uint64_t i = 0; i < side->flow_count; i++)
        buffer_destroy(&side->buffers[i]);
}

void side_begin_row(struct side *side, const struct row *row)
{
    side->row = row;
    for (enum role role = INITIATOR; role < ROLE_COUNT; role++)
        side->layouts[role] = layout_create(side->flags, row, role);
}

void side_end_row(struct side *side)
{
    for (enum role role = INITIATOR; role < ROLE_COUNT; role++)
        layout_destroy(&side->layouts[role]);
}

void side_apply_pattern(struct side *side, enum pattern_step step)
{
    for (uint64_t i = 0; side->flags->check_consistency && i < side->flow_count; i++)
        buffer_apply(&side->buffers[i], side->row, &side->layouts[side->role], step);
}
