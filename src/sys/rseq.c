#include "sys/rseq.h"

#include <dlfcn.h>
#include <linux/rseq.h>
#include <stddef.h>

static const ptrdiff_t *area_offset;

/* Linking to these would keep the library from loading with an older glibc. */
__attribute__((constructor)) static void find_area(void)
{
    const unsigned *size = dlsym(RTLD_DEFAULT, "__rseq_size");
    if (size && *size)
        area_offset = dlsym(RTLD_DEFAULT, "__rseq_offset");
}

uint64_t *rseq_current_sequence(void)
{
    if (!area_offset)
        return NULL;
    char *area = (char *)__builtin_thread_pointer() + *area_offset;
    return (void *)(area + offsetof(struct rseq, rseq_cs));
}
