/* The memory at one end of a flow: a partition for each thread. */
#ifndef CLI_BENCH_BUFFER_H
#define CLI_BENCH_BUFFER_H

#include "bench/layout.h"

struct buffer {
    const struct flags *flags;
    uint64_t flow;
    kvf_mem_type type;
    unsigned char *bytes;   /* for VRAM, a copy in which the pattern is made and checked */
    struct kvf_desc region; /* what transfers use. The device of VRAM is its GPU */
    bool is_pinned;
};

/* Pages that are all present. They are reserved huge ones with --use_hugepages. */
unsigned char *pages_allocate(const struct flags *flags, size_t size);
void pages_free(const struct flags *flags, unsigned char *bytes, size_t size);

/* VRAM needs gpu_start(), and so does pinning DRAM. */
struct buffer buffer_create(const struct flags *flags, enum role role, uint64_t flow, bool pins);
void buffer_destroy(struct buffer *buffer);

enum pattern_step {
    FILL_SOURCE,      /* gives the row's blocks their pattern */
    FILL_DESTINATION, /* gives them its opposite */
    VERIFY,           /* fails unless they hold it */
};

void buffer_apply(struct buffer *buffer, const struct row *row, const struct layout *layout,
                  enum pattern_step step);

#endif
