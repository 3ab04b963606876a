/* What the engine's files share. */
#ifndef KVF_STORAGE_INTERNAL_H
#define KVF_STORAGE_INTERNAL_H

#include "storage/storage.h"

/* The part of one descriptor that is in a batch. */
struct share {
    size_t descriptor;
    uint64_t address, length;
    size_t extent;
    uint64_t start; /* within the extent */
};

/* The part of an errand that one thread has taken. */
struct claim {
    struct errand *errand;
    struct object *object;
    struct cursor from;
    size_t shares;
    uint64_t bytes;
    bool is_alone;
};

/* One of the engine's threads, or without threads whichever caller helps. */
struct hand {
    struct storage *storage;
    pthread_t thread;
    struct list idle_node;
    atomic_uint asleep; /* a futex */
    void *channel;

    struct claim claim;
    struct batch batch;
    size_t capacity; /* of each of the next four */
    struct share *shares;
    struct extent *extents;
    struct iovec *vectors;
    void **memories;
    struct region **held;
    size_t held_count, held_capacity;

    struct gpu *gpu; /* of the batch's memory; NULL for host memory */
    bool is_staged;
    char *staging; /* pinned */
    size_t staging_bytes;
    cuda_context staging_context;
};

struct storage {
    struct storage_config config;
    struct storage_traits traits;
    atomic_bool closed;
    int event_fd;               /* without threads */
    pthread_mutex_t help_lock;  /* likewise; held while a caller uses the one hand */
    pthread_rwlock_t open_lock; /* queries hold it for reading */
    atomic_uint arrivals;       /* what a spinning thread watches */

    pthread_mutex_t lock;  /* of the rest, and of running errands */
    struct list errands;   /* all that run */
    struct list claimable; /* those with work left, which take turns */
    struct list gated;     /* those that wait for the application's GPU work */
    struct list timed;     /* those with a deadline, the earliest first */
    struct list idle;      /* sleeping hands, the latest last */
    unsigned hand_count, busy, waking;
    int poster_cpu; /* of the latest post */
    bool has_spinner, has_gatekeeper, has_timekeeper;
    pthread_t timekeeper;
    uint64_t alarm_ns;         /* when it next looks */
    atomic_uint alarm_changes; /* a futex */
    struct hand hands[];
};

static inline const struct segment *errand_segment(const struct errand *errand, size_t position)
{
    return &errand->plan->segments[errand->order[position]];
}

static inline struct stored_file *file_of(const struct storage *storage,
                                          const struct region *region)
{
    return region->hardware[storage->config.backend_index].handle;
}

/* engine.c. Under the lock, for a running errand. kvf_last_error() is the reason. */
void errand_end_early(struct errand *errand, kvf_status status);

/* deadline.c. The first two run under the lock, and the last once the engine is closed. */
void deadline_start(struct errand *errand);
void deadlines_enforce(struct storage *storage);
void deadlines_stop(struct storage *storage);

/* claim.c. All under the engine's lock. */
void errand_reset(struct errand *errand);
struct claim errand_claim(struct errand *errand);
/* Fails what has not been claimed, and asks the backend to drop the rest. */
void errand_halt(struct errand *errand, kvf_status status);
/* Books a batch that has run. */
void errand_book(struct errand *errand, const struct hand *hand);
/* Books a claim that could not run. kvf_last_error() is the reason. */
void errand_book_refusal(struct errand *errand, const struct claim *claim, kvf_status status);
/* Fails all of an object's descriptors. kvf_last_error() is the reason, unless one is known. */
void errand_fail_object(struct errand *errand, struct object *object, kvf_status status);
void errand_conclude(struct errand *errand);

/* batch.c. These run without the lock. */
/* Turns the claim into extents, and holds their regions until hand_let_go(), even on failure. */
kvf_status hand_prepare(struct hand *hand);
kvf_status hand_run(struct hand *hand);
kvf_status hand_seal(struct hand *hand, bool keep);
void hand_let_go(struct hand *hand);
void hand_close(struct hand *hand);

/* staging.c */
/* Points the extents at pinned memory. */
kvf_status staging_lay_out(struct hand *hand);
/* Between that and the GPU: for a WRITE all shares, and for a READ those that have arrived. */
kvf_status staging_copy(struct hand *hand);
void staging_free(struct hand *hand);

static inline bool share_is_done(const struct hand *hand, const struct share *share)
{
    return share->start + share->length <= hand->extents[share->extent].done;
}

#endif
