/* The processes of a run. Rank 0 has sockets to each of the others, for exchanging
 * metadata and for barriers. Once the group has started, the loss of one ends them all. */
#ifndef CLI_BENCH_GROUP_H
#define CLI_BENCH_GROUP_H

#include "bench/topology.h"

#define MAX_RANKS (2 * MAX_DEVICES)

struct rank_sockets {
    int control;
    int heartbeat; /* carries only heartbeats */
};

struct group {
    const struct flags *flags;
    uint64_t rank;
    uint64_t size;
    struct rank_sockets sockets[MAX_RANKS]; /* by the rank at the other end */
    kvf_agent *idle_agent; /* NULL, or one without threads, to progress while waiting */

    pthread_t watcher;
    int stop_fd;
    pthread_t reaper; /* only in a process that has started the others */
    bool has_children;
};

/* Each sets rank, size and sockets, or fails. group_fork() returns in each process that it starts.
 */
void group_fork(struct group *group);
void group_join_by_asio(struct group *group);
void group_join_by_etcd(struct group *group);

/* Starts the heartbeats. Exits unless all ranks have the same flags. */
void group_start(struct group *group);
void group_finish(struct group *group);

struct message {
    void *bytes; /* followed by a zero */
    size_t length;
};

/* Collective calls, which every rank makes. `awaited` says, for an error, what the others were to
 * do. group_share() returns every rank's message. */
struct message *group_share(const struct group *group, const void *bytes, size_t length,
                            const char *awaited);
void group_free_messages(const struct group *group, struct message *messages);
void group_barrier(const struct group *group, const char *awaited);

/* As group_share(), for a struct. The caller frees the array. */
void *group_gather(const struct group *group, const void *item, size_t size, const char *awaited);

/* Exits because that rank is lost, with errno as the reason. */
_Noreturn void group_lose(const struct group *group, uint64_t rank);

#endif
