/* What a child of fork() must not share with its parent. A socket that it kept would hide the
 * parent's death from peers, and a port or a file lock would stay taken. Sockets come from
 * kvf_socket() and kvf_accept(), and RDMA devices from kvf_rdma_open_begin(), in backend.h. */
#ifndef KVF_SYS_FORK_H
#define KVF_SYS_FORK_H

#include <kvferry/backend.h>

#include <pthread.h>
#include <sys/types.h>

/* How many forks lie between the library's loading and this process. What was made at another count
 * is the parent's, and has none of its threads here. */
extern unsigned process_forks;

/* Other threads' fork() waits between these two. Call no function that tracks a
 * descriptor meanwhile, but the next. */
void hold_forks(void);
void release_forks(void);

/* Between those two: keeps a descriptor that another library has just opened from a child, and from
 * exec(). Returns it, or passes on a negative one with its errno. */
int uninherit(int fd);

/* As openat() with O_CLOEXEC, for a file that will be locked. A child does not get it. */
int open_uninherited(int directory, const char *name, int flags, mode_t mode);

/* Maps a file shared and writable, or with -1 private memory, which a child does not get. On
 * failure it returns NULL and sets errno. */
void *map_uninherited(int fd, size_t bytes);

/* Defines a process-wide mutex that is free in a child, so what it guards must be usable at any
 * moment. Taking it before the fork instead could deadlock with a dlopen() under it. */
#define DEFINE_PROCESS_MUTEX(name)                                                                 \
    static pthread_mutex_t name = PTHREAD_MUTEX_INITIALIZER;                                       \
    static void name##_reset(void)                                                                 \
    {                                                                                              \
        pthread_mutex_init(&(name), NULL);                                                         \
    }                                                                                              \
    __attribute__((constructor)) static void name##_watch_forks(void)                              \
    {                                                                                              \
        pthread_atfork(NULL, NULL, name##_reset);                                                  \
    }                                                                                              \
    static pthread_mutex_t name

#endif
