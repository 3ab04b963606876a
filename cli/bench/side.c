#include "bench/side.h"

#include "fail.h"
#include "gpu.h"

void side_open(struct side *side, const char *name)
{
    const struct flags *flags = side->flags;
    if (side->type == KVF_MEM_VRAM || side->peer_type == KVF_MEM_VRAM) {
        const char *unavailable = gpu_start();
        if (unavailable)
            refuse("cannot use --%s_seg_type VRAM: %s",
                   flags->initiator_type == KVF_MEM_VRAM ? "initiator" : "target", unavailable);
    }

    struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
    require(kvf_agent_create(name, &opts, &side->agent), "create an agent");
    kvf_status status =
        kvf_agent_add_backend(side->agent, flags->backend, flags->params, flags->param_count);
    if (status != KVF_OK)
        refuse("cannot use --backend %s: %s", flags->backend, kvf_last_error());

    side->buffer = buffer_create(flags, side->type, side->peer_type);
    struct kvf_desc region = buffer_region(&side->buffer);
    require(kvf_memory_register(side->agent, side->type, &region, 1, NULL), "register the buffer");
}

void side_close(struct side *side)
{
    kvf_agent_destroy(side->agent);
    buffer_destroy(&side->buffer);
}

void side_begin_row(struct side *side, const struct row *row)
{
    if (side->flags->check_consistency)
        buffer_fill(&side->buffer, row, side->is_source);
    channel_meet(&side->channel, "fill its buffer");
}

void side_end_row(struct side *side, const struct row *row)
{
    if (side->flags->check_consistency && !side->is_source)
        buffer_verify(&side->buffer, row);
    channel_meet(&side->channel, "confirm the transfers");
}
