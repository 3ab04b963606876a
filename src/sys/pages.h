#ifndef KVF_SYS_PAGES_H
#define KVF_SYS_PAGES_H

#include <stdbool.h>
#include <stdint.h>

enum page_access {
    PAGES_UNUSABLE,
    PAGES_READ_ONLY,
    PAGES_WRITABLE
};

/* Asks the kernel, so it cannot fault. The whole range must be mapped; its protection is judged
 * by the first and last page. */
enum page_access probe_pages(uint64_t address, uint64_t length);

/* Faults in the page at `address`. Without `write` the answer is at most PAGES_READ_ONLY. */
enum page_access probe_word(uint64_t address, bool write);

/* Whether these pages, at least two, are surely one mapping of private anonymous memory. It needs
 * no /proc. The page after them must be mapped. */
bool is_private_anonymous(uint64_t start, uint64_t end);

#endif
