/* The kernel's restartable sequences, for which glibc registers each thread. */
#ifndef KVF_SYS_RSEQ_H
#define KVF_SYS_RSEQ_H

#include <stdint.h>

/* The calling thread's `rseq_cs` field. NULL on all threads where the process has no rseq. */
uint64_t *rseq_current_sequence(void);

#endif
