/* Takes the place of ring.c in a build without liburing. No ring can be opened, so none is used. */
#include "backends/file/file.h"

kvf_status ring_open(unsigned depth, struct io_uring **ring_out)
{
    (void)depth;
    (void)ring_out;
    return KVF_FAIL(KVF_ERR_BACKEND, "this build has no liburing");
}

void ring_close(struct io_uring *ring)
{
    (void)ring;
}

bool ring_run(struct kvf_batch *batch, size_t count)
{
    (void)batch;
    (void)count;
    return false;
}
