#include "support/stored.h"

#include <unistd.h>

const char *stored_object_backend = "OBJ";

struct pool stored_open(enum pool_kind kind)
{
    static unsigned opened;
    struct pool pool = {.kind = kind, .fd = -1};
    if (kind == POOL_FILE) {
        char path[] = "/tmp/kvferry-pool-XXXXXX";
        pool.fd = mkstemp(path);
        require(pool.fd >= 0 && unlink(path) == 0 && ftruncate(pool.fd, POOL_BYTES) == 0);
        snprintf(pool.name, sizeof pool.name, "rw:/proc/self/fd/%d", pool.fd);
    } else {
        snprintf(pool.name, sizeof pool.name, "pools/%d-%u", (int)getpid(), ++opened);
    }
    pool.view = view_map(pool.fd);
    return pool;
}

void stored_close(const struct pool *pool)
{
    if (pool->fd >= 0)
        close(pool->fd);
    view_unmap(pool->view);
}

static void move_view(const struct pool *pool, kvf_op op, size_t offset, size_t length)
{
    if (pool->kind == POOL_FILE)
        return;
    kvf_agent *agent = make_agent("viewer", NULL, stored_object_backend, NULL);
    register_block(agent, pool->view, POOL_BYTES);
    expect_ok(pool_register(pool, agent, pool_block(pool, 0, POOL_BYTES)));
    kvf_xfer *xfer =
        make_typed_xfer(agent, op, KVF_MEM_DRAM, block_at(pool->view + offset, length), "viewer",
                        KVF_MEM_OBJECT, pool_block(pool, offset, length), length);
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_agent_destroy(agent);
}

void stored_fetch(const struct pool *pool, size_t offset, size_t length)
{
    move_view(pool, KVF_READ, offset, length);
}

void stored_store(const struct pool *pool)
{
    move_view(pool, KVF_WRITE, 0, POOL_BYTES);
}
