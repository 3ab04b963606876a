/* Sending large frames without a copy. The kernel takes references to the pages that a frame was
 * gathered into, where send() would clear new pages and copy it. Those pages are ours, never the
 * user's, so a request can still be cancelled at once.
 *
 * On one host the kernel holds them until the peer has read them, and does not say when. A slot is
 * therefore lent until the peer's receipt comes. Each channel has its own slots, so a false receipt
 * shows a peer nothing that was meant for another. */
#ifndef KVF_TCP_LENDING_H
#define KVF_TCP_LENDING_H

#include "base/util.h"

#include <stdbool.h>
#include <sys/types.h>

#define LENDING_SLOTS 16
#define SLOT_BYTES (256 * KIB)

struct lender {
    char *slots; /* NULL while it is closed */
    int pipe[2];
    size_t piped;  /* of the frame that is being sent */
    uint32_t lent; /* bit N: slot N. It outlasts closing, as receipts do */
    uint64_t used_ns;
};

/* False where the memory or the descriptors cannot be had. */
bool lender_open(struct lender *lender);
/* Pages that are still lent stay with the kernel. */
void lender_close(struct lender *lender);

/* The lowest, which is the likeliest to have its pages. LENDING_SLOTS if all are lent. */
unsigned lender_free_slot(const struct lender *lender);

/* As send() for the rest of a frame in a slot. Until all has gone, it takes no other frame.
 * EOPNOTSUPP: this system cannot do it, and the rest may be sent in any way. */
ssize_t lender_send(struct lender *lender, int socket, const char *rest, size_t length);

#endif
