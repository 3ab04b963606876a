/* Takes the place of ring.c in a build without liburing. No ring can be opened, so none is used. */
#include "files/files.h"

kvf_status ring_open(unsigned depth, struct ring **ring_out)
{
    (void)depth;
    (void)ring_out;
    return KVF_FAIL(KVF_ERR_BACKEND, "this build has no liburing");
}

void ring_close(struct ring *ring)
{
    (void)ring;
}

bool ring_run(struct ring *ring, struct batch *batch, const size_t *extents, size_t count)
{
    (void)ring;
    (void)batch;
    (void)extents;
    (void)count;
    return false;
}
