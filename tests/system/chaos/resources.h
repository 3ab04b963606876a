/* A process's memory, descriptors and threads over a run. */
#ifndef KVF_CHAOS_RESOURCES_H
#define KVF_CHAOS_RESOURCES_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define QUARTERS 4
#define MAX_SAMPLES 1000

enum resource {
    RESIDENT_KIB,
    DESCRIPTORS,
    THREADS,
    RESOURCES
};

struct resources {
    uint64_t duration_ms;
    size_t count;
    uint64_t samples[RESOURCES][MAX_SAMPLES];
};

void resources_init(struct resources *resources, unsigned seconds);
void resources_sample(struct resources *resources, pid_t pid, uint64_t elapsed_ms); /* if due */

/* Prints each quarter's median. The first is for warming up. A short run is not judged. */
bool resources_stayed_flat(struct resources *resources, unsigned member);

#endif
