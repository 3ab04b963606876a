/* The fixture of the scripted tests: two connected agents on the scripted transport. */
#ifndef KVF_TESTS_STAGE_H
#define KVF_TESTS_STAGE_H

#include "conn/frame.h"
#include "scripted/transport.h"
#include "support/neighbours.h"

/* Blocks that go in frames, and blocks that go by RMA. */
#define SMALL ((size_t)512)
#define LARGE ((size_t)2048)

extern struct neighbours stage;

int stage_open(void **state);
int stage_close(void **state);
#define STAGE_TEST(test) cmocka_unit_test_setup_teardown(test, stage_open, stage_close)

/* Installs the plugin's file as the backend SCRIPT, in a temporary folder. */
void stage_install_plugin(const char *file);
void stage_remove_plugin(void);

kvf_agent *stage_agent(const char *name, const char *backend);

/* Makes the initiator anew, with a stall timeout. It is not connected. */
void stage_use_stall_timeout(int64_t timeout_ms);

/* Delivers all frames, again and again, until it holds. */
#define stage_until(condition)                                                                     \
    for (int waited_ms = 0; stage_deliver_all(), !(condition); waited_ms += 2, sleep_ms(2))        \
    require(waited_ms < TEST_TIMEOUT_MS)

/* Lets both agents do all that they can without anything arriving. */
void stage_step(void);
/* Delivers frames in order, until there are none. The NIC stays still. */
void stage_deliver_all(void);
/* Delivers frames and completes puts and gets, until there are none. */
void stage_settle(void);
/* Delivers frames until one of that kind is next. */
struct script_frame *stage_advance_to(enum message_kind kind);

/* Posts unmerged blocks at the same offset on both sides, with a notification unless it is NULL. */
kvf_xfer *stage_post(kvf_op op, size_t offset, size_t length, size_t block, const char *message);
/* Destroys it, and returns what it had come to. */
kvf_status stage_finish(kvf_xfer *xfer);
/* Delivers frames until there is one. The caller frees it. */
struct kvf_notification *stage_await_notification(void);
size_t stage_count_notifications(void);

/* Each runs a group of tests, and returns how many failed. */
int test_loading(void);
int test_ordering(void);
int test_damage(void);
int test_one_copy(void);
int test_handshake(void);
int test_resuming(void);
int test_rma(void);
int test_fencing(void);
int test_liveness(void);
int test_scheduling(void);
int test_rerouting(void);
int test_long_path(void);
int test_totals(void);

#endif
