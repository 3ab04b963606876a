/* Stores that another process can stop, even while this one is frozen.
 *
 * Each store compares a shared word first, and the two form a restartable sequence (rseq). A thread
 * that loses its CPU between them begins again, so it cannot wake up later and store all the same.
 * The bytes are loaded before the comparison. So none is stored that was read after the word
 * changed.
 */
#ifndef KVF_DEVICE_HOST_GUARD_H
#define KVF_DEVICE_HOST_GUARD_H

#include "device/host/copy.h"

#include <string.h>

/* A guard as one thread uses it. */
struct thread_guard {
    struct copy_guard guard;
    uint64_t *sequence; /* where the kernel looks for the thread's current one */
};

#if defined(__x86_64__)
#include <emmintrin.h>

/* Label 3 is a struct rseq_cs. The kernel requires the C library's signature before label 4. */
/* NOLINTBEGIN(portability-no-assembler): a sequence is a range of instructions */
#define GUARDED_STORE(with, instruction, to, kind, bytes)                                          \
    __asm__ volatile(".pushsection .data.rel.ro, \"aw\"\n"                                         \
                     ".balign 32\n"                                                                \
                     "3: .quad 0, 1f, 2f - 1f, 4f\n"                                               \
                     ".popsection\n"                                                               \
                     ".pushsection .text.rseq_abort, \"ax\"\n"                                     \
                     ".long 0x53053053\n"                                                          \
                     "4: jmp 0f\n"                                                                 \
                     ".popsection\n"                                                               \
                     "0: leaq 3b(%%rip), %%rax\n"                                                  \
                     "movq %%rax, (%[sequence])\n"                                                 \
                     "1: cmpq %[value], (%[word])\n"                                               \
                     "jne 2f\n" instruction " %[data], (%[address])\n"                             \
                     "2:"                                                                          \
                     :                                                                             \
                     : [sequence] "r"((with).sequence), [word] "r"((with).guard.word),             \
                       [value] "r"((with).guard.value), [address] "r"(to), [data] kind(bytes)      \
                     : "rax", "cc", "memory")
/* NOLINTEND(portability-no-assembler) */

/* For less than a cache line. The last store may overlap the one before. */
static inline void copy_short_guarded(char *to, const char *from, size_t length,
                                      struct thread_guard guard)
{
    if (length < sizeof(__m128i)) {
        size_t at = 0;
        for (uint64_t word; at + sizeof word <= length; at += sizeof word) {
            memcpy(&word, from + at, sizeof word);
            GUARDED_STORE(guard, "movq", to + at, "r", word);
        }
        for (; at < length; at++)
            GUARDED_STORE(guard, "movb", to + at, "q", from[at]);
        return;
    }
    size_t last = length - sizeof(__m128i);
    for (size_t at = 0; at < last; at += sizeof(__m128i))
        GUARDED_STORE(guard, "movdqu", to + at, "x", _mm_loadu_si128((const void *)(from + at)));
    GUARDED_STORE(guard, "movdqu", to + last, "x", _mm_loadu_si128((const void *)(from + last)));
}
#endif

#endif
