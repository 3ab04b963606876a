#include "sys/pages.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum page_access probe_word(uint64_t address, bool write)
{
    uintptr_t word = address & ~(uintptr_t)3;
    uint32_t unused = 0;
    /* An atomic addition of zero, and then a comparison, neither of which wakes anyone. */
    if (write && (syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word,
                          FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0)) >= 0 ||
                  errno != EFAULT))
        return PAGES_WRITABLE;
    if (syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, &unused, 0) >= 0 ||
        errno != EFAULT)
        return PAGES_READ_ONLY;
    return PAGES_UNUSABLE;
}

enum page_access probe_pages(uint64_t address, uint64_t length)
{
    uint64_t into_page = address % (uint64_t)sysconf(_SC_PAGESIZE);
    if (msync((void *)(uintptr_t)(address - into_page), into_page + length, MS_ASYNC) &&
        errno == ENOMEM)
        return PAGES_UNUSABLE;
    enum page_access first = probe_word(address, true);
    enum page_access last = probe_word(address + length - 1, true);
    return first < last ? first : last;
}
