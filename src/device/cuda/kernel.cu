/* `make ptx` compiles this to kernel.ptx. */
#include "kernel_lane.h"

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS, 1)
    kvf_copy_pieces(const struct piece *pieces, unsigned count)
{
    copy_pieces(pieces, count, blockIdx.x, gridDim.x, threadIdx.x);
}
