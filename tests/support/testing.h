/* cmocka, and what all C tests share. */
#ifndef KVF_TESTS_TESTING_H
#define KVF_TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <kvferry/kvferry.h>

#include "base/util.h"

/* Only a hang takes this long, even in an emulator. */
#define TEST_TIMEOUT_MS 120000

#define OURS 1 /* what the pools hold at first */
#define THEIRS 2

/* A list of parameters for make_agent(). */
#define PARAMS(...) ((const struct kvf_param[]){__VA_ARGS__, {NULL, NULL}})

#define expect_ok(call) check_status(call, KVF_OK, "", __FILE__, __LINE__)
/* The error's text must contain `naming`. */
#define expect_error(call, status, naming) check_status(call, status, naming, __FILE__, __LINE__)
#define expect_text(text, part) check_text(text, part, __FILE__, __LINE__)
#define require(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
/* Polls until the condition holds. */
#define eventually(condition)                                                                      \
    for (int waited_ms = 0; !(condition); waited_ms += 2, sleep_ms(2))                             \
    (waited_ms < TEST_TIMEOUT_MS ? (void)0 : give_up("never: " #condition, __FILE__, __LINE__))

void check_status(kvf_status got, kvf_status wanted, const char *naming, const char *file,
                  int line);
void check_text(const char *text, const char *part, const char *file, int line);
_Noreturn void give_up(const char *why, const char *file, int line);

/* A seeded generator: the same state gives the same numbers. */
uint64_t random_below(uint64_t *state, uint64_t bound);
void fill_random(void *memory, size_t length, uint64_t seed);
size_t count_bytes(const void *memory, size_t length, int value);
void sleep_ms(long milliseconds);
size_t count_files(const char *folder); /* with . and .. */
size_t count_sockets_of_child(void);    /* forks one */
uint64_t read_number(const char *path); /* a number that the kernel shows as a file */
void empty_folder(const char *folder);

/* A socket on a free loopback port, which a listener that allows reuse may share. Until one
 * listens, connections are refused. */
int bind_loopback(int *port_out);
int connect_loopback(int port);

static inline struct kvf_desc block_at(const void *address, size_t length)
{
    return (struct kvf_desc){(uintptr_t)address, length, 0};
}

/* With one backend, and that on loopback. `params` ends with a NULL name, or is NULL. */
kvf_agent *make_agent(const char *name, const struct kvf_agent_opts *opts, const char *backend,
                      const struct kvf_param *params);
kvf_agent *make_threadless_tcp_agent(const char *name);
void keep_to_loopback(void);
void introduce(kvf_agent *newcomer, kvf_agent *to);
void register_block(kvf_agent *agent, const void *address, size_t length);

kvf_xfer *make_xfer(kvf_agent *agent, kvf_op op, struct kvf_desc local, const char *peer,
                    struct kvf_desc remote);
/* Like make_xfer(), with unmerged blocks of `block` bytes. */
kvf_xfer *make_split_xfer(kvf_agent *agent, kvf_op op, struct kvf_desc local, const char *peer,
                          struct kvf_desc remote, size_t block);
kvf_xfer *make_typed_xfer(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                          struct kvf_desc local, const char *peer, kvf_mem_type remote_type,
                          struct kvf_desc remote, size_t block);
void post_xfer(kvf_xfer *xfer);
kvf_status run_xfer(kvf_xfer *xfer); /* posts and waits */
struct kvf_xfer_info describe_xfer(kvf_xfer *xfer);

/* What the process writes to stderr in between, until the next capture. */
void capture_log(void);
const char *captured_log(void);

#endif
