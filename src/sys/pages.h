#ifndef KVF_SYS_PAGES_H
#define KVF_SYS_PAGES_H

#include <stdint.h>

enum page_access {
    PAGES_UNUSABLE,
    PAGES_READ_ONLY,
    PAGES_WRITABLE
};

/* Asks the kernel, so it cannot fault. The whole range must be mapped; its protection is judged
 * by the first and last page. */
enum page_access probe_pages(uint64_t address, uint64_t length);

#endif
