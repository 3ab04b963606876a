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

static void a_failed_writeback_fails_every_write_that_it_may_have_lost(void **state)
{
    (void)state;
    static char memory[BLOCK_BYTES];
    const struct kvf_param params[] = {{"sync", "true"}, {NULL, NULL}};
    kvf_agent *agent = make_agent("me", NULL, "POSIX", params);
    int file = memfd_create("file", 0);
    register_block(agent, memory, sizeof memory);
    expect_ok(kvf_memory_register(agent, KVF_MEM_FILE, &(struct kvf_desc){0, 0, (uint64_t)file}, 1,
                                  NULL));
    const struct kvf_desc local = block_at(memory, sizeof memory);
    kvf_xfer *writes[2];
    for (size_t i = 0; i < COUNT_OF(writes); i++)
        expect_ok(kvf_xfer_create(agent, KVF_WRITE, KVF_MEM_DRAM, &local, "me", KVF_MEM_FILE,
                                  &(struct kvf_desc){i * BLOCK_BYTES, BLOCK_BYTES, (uint64_t)file},
                                  1, NULL, &writes[i]));

    post_xfer(writes[0]);
    require(!sem_wait(&is_syncing));
    post_xfer(writes[1]);
    for (struct stat facts = {0}; facts.st_size < (off_t)(2 * BLOCK_BYTES); usleep(1000))
        require(!fstat(file, &facts));
    require(!sem_post(&may_fail));
    for (size_t i = 0; i < COUNT_OF(writes); i++)
        expect_error(kvf_xfer_wait(writes[i], PATIENCE_MS), KVF_ERR_BACKEND,
                     "cannot sync it: Input/output error");

    for (size_t i = 0; i < COUNT_OF(writes); i++) {
        expect_ok(run_xfer(writes[i]));
        expect_ok(kvf_xfer_destroy(writes[i]));
    }
    kvf_agent_destroy(agent);
    close(file);
}

int main(void)
{
    require(!sem_init(&is_syncing, 0, 0) && !sem_init(&may_fail, 0, 0));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_writeback_fails_every_write_that_it_may_have_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
