/* Zero-copy sends of large frames. With vmsplice() the kernel takes references to the pages that a
 * frame was gathered into, where send() would clear new pages and copy it. Those pages are ours,
 * never the user's, so a request can still be cancelled at once.
 *
 * On one host the kernel holds the pages until the peer has read them, and does not say when. A
 * slot therefore stays in flight until the peer sends its completion. Each channel has its own
 * slots, so a false completion shows a peer nothing that was meant for another. */
#ifndef KVF_TCP_ZEROCOPY_H
#define KVF_TCP_ZEROCOPY_H

#include "base/util.h"

#include <stdbool.h>
#include <sys/types.h>

#define ZC_SLOTS 16
#define ZC_GENERATIONS 64
#define SLOT_BYTES (256 * KIB)

struct zc_sender {
    char *slots; /* NULL while it is closed */
    int pipe[2];
    size_t piped;        /* bytes of the current frame that are in the pipe */
    uint32_t in_flight;  /* bit N: slot N */
    unsigned generation; /* changes on closing, since completions of the old slots still arrive */
    uint64_t used_ns;
};

/* Returns whether a connected socket sends faster this way than by copying. */
bool zc_prepare_socket(int socket);

/* Returns false if memory or descriptors are short. */
bool zc_open(struct zc_sender *zc);
/* The kernel keeps its references to pages that are still in flight. */
void zc_close(struct zc_sender *zc);

/* Returns the lowest free slot, whose pages are likeliest to be resident, or ZC_SLOTS. */
unsigned zc_free_slot(const struct zc_sender *zc);

/* As send(), for the rest of a frame in a slot. Finish one frame before starting another.
 * EOPNOTSUPP: the system denies splicing, and the caller may send the rest in another way. */
ssize_t zc_send(struct zc_sender *zc, int socket, const char *rest, size_t length);

#endif
