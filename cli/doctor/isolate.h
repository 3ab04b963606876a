/* Every check runs in a process of its own, since a broken driver or library may hang or crash.
 * The first process loads neither UCX nor CUDA, which would not survive a fork. */
#ifndef CLI_DOCTOR_ISOLATE_H
#define CLI_DOCTOR_ISOLATE_H

#include <stddef.h>
#include <sys/types.h>

/* A crash, or no end within the limit, is reported as a failure of `what`. */
void isolate(const char *what, double limit_s, void (*check)(const void *), const void *argument);

/* As fork(), but the child dies with its parent. */
pid_t fork_dependent(void);

/* Zeroed memory that later children share. */
void *allocate_shared(size_t size);

double seconds_now(void);
void sleep_ms(unsigned milliseconds);

#endif
