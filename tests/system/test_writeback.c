/* A disk that fails while it writes back. This program's fdatasync() stands in for the kernel's,
 * and like it reports the failure to one caller alone. */
#include "support/testing.h"

#include <errno.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define BLOCK_BYTES (4 * KIB)

static atomic_bool has_failed;
static sem_t is_syncing, may_fail;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's is reserved. */
KVF_API int fdatasync(int fd)
{
    (void)fd;
    if (atomic_exchange(&has_failed, true))
        return 0;
    require(!sem_post(&is_syncing) && !sem_wait(&may_fail));
    errno = EIO;
    return -1;
}

struct writer_of_block {
    kvf_agent *agent;
    int fd;
};

static char memory[BLOCK_BYTES];

static kvf_agent *make_syncing_agent(void)
{
    const struct kvf_param params[] = {{"sync", "true"}, {NULL, NULL}};
    kvf_agent *agent = make_agent("me", NULL, "POSIX", params);
    register_block(agent, memory, sizeof memory);
    return agent;
}

static void register_range(kvf_agent *agent, int fd, uint64_t offset, uint64_t length)
{
    expect_ok(kvf_memory_register(agent, KVF_MEM_FILE,
                                  &(struct kvf_desc){offset, length, (uint64_t)fd}, 1, NULL));
}

/* The first one's sync takes the report, once the second has written its block too. */
static void expect_both_to_fail(struct writer_of_block first, struct writer_of_block second)
{
    const struct writer_of_block writers[] = {first, second};
    const struct kvf_desc local = block_at(memory, sizeof memory);
    kvf_xfer *writes[2];
    for (size_t i = 0; i < COUNT_OF(writes); i++) {
        const struct kvf_desc remote = {i * BLOCK_BYTES, BLOCK_BYTES, (uint64_t)writers[i].fd};
        expect_ok(kvf_xfer_create(writers[i].agent, KVF_WRITE, KVF_MEM_DRAM, &local, "me",
                                  KVF_MEM_FILE, &remote, 1, NULL, &writes[i]));
    }

    atomic_store(&has_failed, false);
    post_xfer(writes[0]);
    require(!sem_wait(&is_syncing));
    post_xfer(writes[1]);
    for (struct stat facts = {0}; facts.st_size < (off_t)(2 * BLOCK_BYTES); usleep(1000))
        require(!fstat(first.fd, &facts));
    require(!sem_post(&may_fail));
    for (size_t i = 0; i < COUNT_OF(writes); i++)
        expect_error(kvf_xfer_wait(writes[i], TEST_TIMEOUT_MS), KVF_ERR_BACKEND,
                     "cannot sync it: Input/output error");

    for (size_t i = 0; i < COUNT_OF(writes); i++) {
        expect_ok(run_xfer(writes[i]));
        expect_ok(kvf_xfer_destroy(writes[i]));
    }
}

static void a_failed_writeback_fails_every_write_that_it_may_have_lost(void **state)
{
    (void)state;
    struct writer_of_block writer = {make_syncing_agent(), memfd_create("file", 0)};
    register_range(writer.agent, writer.fd, 0, 0);
    expect_both_to_fail(writer, writer);
    kvf_agent_destroy(writer.agent);
    close(writer.fd);
}

static void it_fails_those_to_another_registration(void **state)
{
    (void)state;
    struct writer_of_block writer = {make_syncing_agent(), memfd_create("file", 0)};
    register_range(writer.agent, writer.fd, 0, BLOCK_BYTES);
    register_range(writer.agent, writer.fd, BLOCK_BYTES, BLOCK_BYTES);
    expect_both_to_fail(writer, writer);
    kvf_agent_destroy(writer.agent);
    close(writer.fd);
}

static void it_fails_those_of_another_agent_to_a_duplicate(void **state)
{
    (void)state;
    struct writer_of_block first = {make_syncing_agent(), memfd_create("file", 0)};
    struct writer_of_block second = {make_syncing_agent(), dup(first.fd)};
    register_range(first.agent, first.fd, 0, 0);
    register_range(second.agent, second.fd, 0, 0);
    expect_both_to_fail(first, second);
    kvf_agent_destroy(first.agent);
    kvf_agent_destroy(second.agent);
    close(first.fd);
    close(second.fd);
}

int main(void)
{
    require(!sem_init(&is_syncing, 0, 0) && !sem_init(&may_fail, 0, 0));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_writeback_fails_every_write_that_it_may_have_lost),
        cmocka_unit_test(it_fails_those_to_another_registration),
        cmocka_unit_test(it_fails_those_of_another_agent_to_a_duplicate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
