/* Two agents on the fake EFA, with a buffer each. Run it under on_p5. */
#ifndef KVF_TESTS_EFA_FIXTURE_H
#define KVF_TESTS_EFA_FIXTURE_H

#include "support/fake_efa/host.h"
#include "system/gpu/buffer.h"

#define BYTES (8 * MIB)
#define RMA_BLOCK (32 * KIB)
#define FRAME_BLOCK (2 * KIB)
#define GPUS 8
#define NICS_PER_GPU 4

enum {
    US,
    THEM
};

struct side {
    struct process process;
    struct buffer buffer;
    struct efa_host *host;
};

/* Of the test that is running. */
extern struct side sides[2];

/* `switches` are for FAKE_EFA. Only our own side is in this process. */
void open_side(struct side *side, const char *name, const char *switches);
/* Registers a new buffer, in place of any other. */
void give_buffer(struct side *side, enum memory memory, int gpu);
void close_side(struct side *side);
/* With buffers on the first GPU, or in host memory. */
void open_sides(enum memory memory, const char *our_switches, const char *their_switches);
int close_sides(void **state);
#define EFA_TEST(test) cmocka_unit_test_teardown(test, close_sides)

struct efa_nic *nic_of_gpu(const struct side *side, int gpu, unsigned index);
uint64_t rma_bytes(const struct side *side);
/* How many NICs of those GPUs have carried puts or gets. */
unsigned count_carriers(const struct side *side, int first_gpu, int gpus);
void forget_counts(const struct side *side);
/* The fault begins once the NIC has carried that much more. */
void fail_nic(struct efa_nic *nic, enum efa_fault fault, uint64_t after_bytes);
void heal_nics(const struct side *side);

/* As its next notification. */
void expect_number(struct side *peer, uint64_t wanted);
/* Moves new contents between our buffer and the peer's, with a notification, and checks both. */
struct kvf_xfer_info move_to(struct side *peer, kvf_op op, size_t block);
/* Paths join as they answer, so this repeats until that many of the peer's NICs have had a part. */
void use_nics_for(struct side *peer, kvf_op op, unsigned count);
/* In both directions. */
void use_nics(struct side *peer, unsigned count);
void expect_move(kvf_op op, size_t block, kvf_route route, const char *reason);

int test_routes(void);
int test_failures(void);
int test_bad_input(void);

#endif
