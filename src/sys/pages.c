#include "sys/pages.h"

#include "sys/fork.h"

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

/* Growing in place must fail, as the next page is taken: with EFAULT if there are several. */
static bool is_one_mapping(uint64_t start, uint64_t end)
{
    return syscall(SYS_mremap, start, end - start, end - start + 1, 0) < 0 && errno == ENOMEM;
}

/* Only private anonymous memory takes MADV_WIPEONFORK. One page gets it, for a moment in which
 * nobody forks. */
bool is_private_anonymous(uint64_t start, uint64_t end)
{
    void *page = (void *)(uintptr_t)start;
    hold_forks();
    bool is_anonymous = is_one_mapping(start, end) && !madvise(page, 1, MADV_WIPEONFORK);
    /* If that split nothing off, the program had given this advice itself. */
    if (is_anonymous && !is_one_mapping(start, end))
        madvise(page, 1, MADV_KEEPONFORK);
    release_forks();
    return is_anonymous;
}
