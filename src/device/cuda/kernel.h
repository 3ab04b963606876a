/* The kernel that copies many small blocks in one launch, as the host sees it:
 *
 *     kvf_copy_pieces(const struct piece *pieces, unsigned count)
 *
 * Each warp takes a piece at a time, so any one-dimensional grid of KERNEL_THREADS works. The
 * pieces lie in pinned host memory. */
#ifndef KVF_DEVICE_CUDA_KERNEL_H
#define KVF_DEVICE_CUDA_KERNEL_H

#include <stdint.h>

#define KERNEL_NAME "kvf_copy_pieces"
#define KERNEL_THREADS 1024
#define WARP_THREADS 32

/* Of any length and alignment. The two ranges do not overlap. */
struct piece {
    uint64_t to, from, length;
};

/* Terminated. */
extern const char kernel_ptx[];

#endif
