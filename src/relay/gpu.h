/* The relay's ways with GPU memory: staging frames, and copying between mapped buffers. */
#ifndef KVF_RELAY_GPU_H
#define KVF_RELAY_GPU_H

#include "memory/cuda/batch.h"
#include "memory/cuda/sharing.h"
#include "relay/link.h"

/* staging.c. Where one of these fails it breaks the link, and then acts as if it had to wait. */

/* NULL when the link must first finish some of its own. */
struct gpu_batch *stage_take(kvf_link *link, struct gpu *gpu, enum gpu_queue queue,
                             bool with_frame);
/* Call it under the read lock of the regions that the batch uses. `job` may be NULL. */
bool stage_launch(kvf_link *link, struct gpu_batch *batch, struct job *job);

/* Gathers the relay's spans behind the `head_bytes` that the caller has put in the batch's frame,
 * and sends that when the GPU is done. */
bool stage_out(kvf_link *link, struct gpu_batch *batch, struct job *job, size_t head_bytes,
               size_t spans);

/* Scatters a payload to the relay's spans. Without a job, the target then sends `answer`. */
bool stage_in(kvf_link *link, struct gpu *gpu, struct job *job, const void *payload, size_t spans,
              const struct header *answer);

/* Sees to the batches that have ended, and sends a frame at most. */
bool staging_progress(kvf_link *link);

/* copies.c */
bool copies_progress(kvf_link *link);
void copy_ended(const struct gpu_batch *batch);

/* loans.c: the initiator's leases. On one host, each has mappings of the target's GPU memory. */
struct loan {
    struct gpu_mapping mapping;
    uint64_t shift; /* from the owner's addresses to ours */
};

static inline const struct loan *loan_of(const struct region *entry)
{
    return (const void *)entry->hardware;
}

/* After either of these, frames must do. */
#define LOAN_REFUSED KVF_ERR_BUSY
#define LOAN_NOT_NOW KVF_ERR_ACTIVE

/* KVF_IN_PROGRESS while it is being asked for. */
kvf_status loan_find(kvf_link *link, struct gpu *gpu, const struct region *remote, uint64_t address,
                     const struct region **entry_out);
const char *loan_refusal(const kvf_link *link);
/* Whether the carrier may put to and get from that region now. If not, the lease is asked for. */
bool loan_permits(kvf_link *link, uint64_t key);
bool loans_are_recalled(const kvf_link *link);
void loans_receive(kvf_link *link, const struct header *header, struct reader *body);
bool loans_progress(kvf_link *link);
bool loans_close(kvf_link *link); /* false while the carrier still uses one */

/* leases.c: the target's record of who has mapped what. */
void leases_receive(kvf_link *link, const struct header *header);
void leases_receive_while_broken(kvf_link *link, const void *frame, size_t length);
bool leases_progress(kvf_link *link);
bool leases_are_idle(const kvf_link *link);
/* Of a broken link: whether its initiator may be alive, and still count on its leases. */
bool leases_outlast_connection(kvf_link *link);
void leases_close(kvf_link *link);

#endif
