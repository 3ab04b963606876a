/* An agent with one backend, in the test's process or in another that takes its orders. */
#ifndef KVF_TESTS_GPU_PROCESS_H
#define KVF_TESTS_GPU_PROCESS_H

#include "application.h"
#include "control.h"
#include "support/testing.h"
#include "sys/clock.h"

#include <sys/types.h>

#define PROCESS_ARGUMENT "--process"
#define PROCESS_BACKEND "PROCESS_BACKEND" /* a variable; without it, TCP */

/* Long enough for something that should not happen to happen. */
#define QUIET_MS 200

#define expect_cuda(call) assert_int_equal(call, CUDA_OK)

/* For a status that came from process_call(). */
#define expect_refusal(process, call, status, naming)                                              \
    check_process(process, call, status, naming, __FILE__, __LINE__)
#define expect_done(process, call) expect_refusal(process, call, KVF_OK, "")

struct process {
    const char *name;
    kvf_agent *agent; /* NULL in another process */
    pid_t pid;
    int socket;
    char error[512]; /* of the latest call */
};

struct process process_here(const char *name);
/* `setting` is NULL, or an argument for env(1), such as NAME=VALUE. */
struct process process_spawn(const char *name, const char *setting);
int process_serve(const char *name);

/* Closes the agent. Another process must then exit cleanly. */
void process_end(struct process *process);
void process_kill(struct process *process);
void process_freeze(const struct process *process);
void process_thaw(const struct process *process);

/* Runs the function in the process, on a copy of the argument that is then copied back. */
typedef kvf_status process_function(kvf_agent *agent, void *argument);
kvf_status process_call(struct process *process, process_function *function, void *argument,
                        size_t size);
void check_process(const struct process *process, kvf_status got, kvf_status wanted,
                   const char *naming, const char *file, int line);

void process_introduce(struct process *newcomer, struct process *to);

struct metadata {
    size_t length;
    char bytes[4 * KIB];
};

void process_export(struct process *process, struct metadata *metadata);
void process_close_agent(struct process *process);
bool process_is_notified(struct process *process, int64_t timeout_ms);

/* The settings and counters of the fake driver or the spy. */
void process_set(struct process *process, const char *setting, long value);
long process_count(struct process *process, const char *counter);
#define expect_mappings(process, count)                                                            \
    assert_int_equal(process_count(process, "ipc_mappings"), count)

/* For a fault in the GPU, or another driver or machine than this one. It skips the test, so call it
 * before making anything. */
void need_fake_cuda(void);

#endif
