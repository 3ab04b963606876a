/* A backend within one process and thread, whose frames, puts and gets move when the test says so.
 * Its agents have no threads, so the test is the only one that ever holds a worker's lock. */
#ifndef KVF_TESTS_TRANSPORT_H
#define KVF_TESTS_TRANSPORT_H

#include <kvferry/backend.h>

#define MAX_PENDING 2048

struct script_frame {
    struct script_channel *to;
    bool ordered;
    size_t length;
    char *data;
};

struct script_batch {
    struct kvf_direct_batch *batch;
    bool is_flush;
};

struct script {
    /* Set by the test. */
    struct kvf_channel_traits traits;
    size_t failing_post;                                /* counts from 1; that post fails at once */
    bool (*gives_key)(const struct kvf_memory *memory); /* NULL: always */
    void (*copy)(void *to, const void *from, size_t length); /* NULL: memcpy() */

    /* On their way, oldest first. */
    struct script_frame frames[MAX_PENDING];
    struct script_batch batches[MAX_PENDING];
    size_t frame_count, batch_count;

    size_t posts, flushes, registrations, channels, channels_opened;
};

extern struct script script;
extern const struct kvf_backend_ops script_backend;
extern const struct kvf_backend_ops *offered_backend;

/* The caller then delivers the frame, or frees its data. */
struct script_frame script_take(size_t index);
void script_deliver(struct script_frame frame);
kvf_link *script_receiver(const struct script_frame *frame);

/* Ends the oldest batch. Only a success moves its data. */
void script_complete(kvf_status status);

/* A channel that never says a word, to the port that was last connected to. */
void script_add_pending_conn(void);

/* The latest connection's initiator gives up its path. The target is not told. */
void script_reroute(void);

/* Breaks every connection. */
void script_cut(void);
/* Only the side that sent this frame learns of it. */
void script_cut_for_sender(const struct script_frame *frame);
/* Only the other side does, and can still answer. */
void script_cut_for_receiver(const struct script_frame *frame, kvf_status status);

#endif
