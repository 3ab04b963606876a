/* An agent with one backend, in the test's process or in another that takes its orders. */
#ifndef KVF_TESTS_GPU_PARTY_H
#define KVF_TESTS_GPU_PARTY_H

#include "application.h"
#include "control.h"
#include "support/testing.h"
#include "sys/clock.h"

#include <sys/types.h>

#define PARTY_ARGUMENT "--party"
#define PARTY_BACKEND "PARTY_BACKEND" /* a variable; without it, TCP */

/* Long enough for something that should not happen to happen. */
#define GLANCE_MS 200

#define expect_cuda(call) assert_int_equal(call, CUDA_OK)

#define eventually(condition)                                                                      \
    for (uint64_t deadline = deadline_after_ms(PATIENCE_MS / 4); !(condition); sleep_ms(2))        \
    (clock_ns() < deadline ? (void)0 : give_up("never: " #condition, __FILE__, __LINE__))

/* For a status that came from party_call(). */
#define expect_refusal(party, call, status, naming)                                                \
    check_party(party, call, status, naming, __FILE__, __LINE__)
#define expect_done(party, call) expect_refusal(party, call, KVF_OK, "")

struct party {
    const char *name;
    kvf_agent *agent; /* NULL in another process */
    pid_t pid;
    int socket;
    char error[512]; /* of the latest call */
};

struct party party_here(const char *name);
/* `setting` is NULL, or NAME=VALUE for its environment. */
struct party party_spawn(const char *name, const char *setting);
int party_serve(const char *name);

/* Closes the agent. Another process must then exit cleanly. */
void party_end(struct party *party);
void party_kill(struct party *party);
void party_freeze(const struct party *party);
void party_thaw(const struct party *party);

/* Runs the function in the party's process, on a copy of the argument that is then copied back. */
typedef kvf_status party_function(kvf_agent *agent, void *argument);
kvf_status party_call(struct party *party, party_function *function, void *argument, size_t size);
void check_party(const struct party *party, kvf_status got, kvf_status wanted, const char *naming,
                 const char *file, int line);

void party_introduce(struct party *newcomer, struct party *to);
void party_close_agent(struct party *party);
bool party_is_notified(struct party *party, int64_t timeout_ms);

/* The stand-in's settings and counters. */
void party_set(struct party *party, const char *setting, long value);
long party_count(struct party *party, const char *counter);

/* These skip the test, so call them before making anything. */
void need_standin(void);
void need_two_gpus(void);

#endif
