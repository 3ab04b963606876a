#include "steps.h"

#define BLOCKS 4
#define FILE_ID 7

static kvf_status create_agent(struct application *application, struct side *side)
{
    const struct kvf_agent_opts opts = {.size = sizeof opts,
                                        .flags =
                                            application->plan->agent_flags | KVF_AGENT_NO_BACKENDS,
                                        .stall_timeout_ms = TEST_TIMEOUT_MS};
    return kvf_agent_create(side == &application->target ? "target" : "initiator", &opts,
                            &side->agent);
}

static kvf_status open_descriptor(struct application *application, struct side *side)
{
    (void)application;
    return kvf_agent_fd(side->agent, &(int){0});
}

static kvf_status add_backend(struct application *application, struct side *side)
{
    const struct plan *plan = application->plan;
    size_t count = 0;
    while (count < COUNT_OF(plan->params) && plan->params[count].name)
        count++;
    return kvf_agent_add_backend(side->agent, plan->backend, plan->params, count);
}

static kvf_status register_memory(struct application *application, struct side *side)
{
    (void)application;
    const struct kvf_desc halves[] = {block_at(side->memory, MEMORY_BYTES / 2),
                                      block_at(side->memory + MEMORY_BYTES / 2, MEMORY_BYTES / 2)};
    return kvf_memory_register(side->agent, KVF_MEM_DRAM, halves, COUNT_OF(halves), NULL);
}

static kvf_mem_type stored_type(const struct plan *plan)
{
    return plan->object ? KVF_MEM_OBJECT : KVF_MEM_FILE;
}

static kvf_status register_file(struct application *application, struct side *side)
{
    const struct plan *plan = application->plan;
    const char *name = plan->object ? plan->object : application->file;
    const struct kvf_register_opts opts = {.size = sizeof opts, .names = &name};
    return kvf_memory_register(side->agent, stored_type(plan), &(struct kvf_desc){0, 0, FILE_ID}, 1,
                               &opts);
}

static kvf_status export_metadata(struct application *application, struct side *side)
{
    return kvf_metadata_export(side->agent, NULL, &application->blob, &application->blob_length);
}

static kvf_status add_peer(struct application *application, struct side *side)
{
    char *name = NULL;
    kvf_status status =
        kvf_peer_add(side->agent, application->blob, application->blob_length, &name);
    kvf_free(name);
    return status;
}

static kvf_status create_exchange(struct application *application, struct side *side)
{
    bool listens = side == &application->target && application->plan->uses_listener;
    const struct kvf_exchange_opts opts = {.size = sizeof opts,
                                           .flags = listens ? KVF_EXCHANGE_LISTEN : 0,
                                           .listen_address = "127.0.0.1",
                                           .fetch_timeout_ms = TEST_TIMEOUT_MS};
    return kvf_exchange_create(side->agent, &opts, &side->exchange);
}

static kvf_status publish(struct application *application, struct side *side)
{
    (void)application;
    return kvf_exchange_send(side->exchange, NULL, 0, NULL, NULL);
}

static kvf_status fetch_peer(struct application *application, struct side *side)
{
    int port = kvf_exchange_port(application->target.exchange);
    kvf_status status =
        kvf_exchange_fetch(side->exchange, "target", port ? "127.0.0.1" : NULL, port, NULL);
    return status ? status : kvf_exchange_wait(side->exchange, "target", TEST_TIMEOUT_MS);
}

/* In falling order, so that the list has several runs. */
static kvf_status prepare_list(struct application *application, struct side *side)
{
    bool is_remote = side == &application->target;
    bool is_file = is_remote && !side->agent;
    struct kvf_desc blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++)
        blocks[BLOCKS - 1 - i] =
            (struct kvf_desc){(is_file ? 0 : (uintptr_t)side->memory) + i * MEMORY_BYTES / BLOCKS,
                              MEMORY_BYTES / BLOCKS, is_file ? FILE_ID : 0};
    const char *peer = is_file ? "initiator" : "target";
    return kvf_list_prepare(application->initiator.agent, is_remote ? peer : NULL,
                            is_file ? stored_type(application->plan) : KVF_MEM_DRAM, blocks, BLOCKS,
                            &side->list);
}

static kvf_status pick_blocks(struct application *application, struct side *side)
{
    const int64_t all[BLOCKS] = {0, 1, 2, 3};
    return kvf_xfer_pick(KVF_READ, side->list, all, application->target.list, all, BLOCKS, NULL,
                         &application->xfer);
}

static kvf_status set_deadline(struct application *application, struct side *side)
{
    (void)side;
    return kvf_xfer_set_deadline(application->xfer, TEST_TIMEOUT_MS);
}

static kvf_status set_notification(struct application *application, struct side *side)
{
    (void)side;
    return kvf_xfer_set_notification(application->xfer, "done", 4);
}

static kvf_status transfer(struct application *application, struct side *side)
{
    (void)side;
    kvf_status status = kvf_xfer_post(application->xfer);
    if (!(application->plan->agent_flags & KVF_AGENT_NO_THREADS))
        return status == KVF_IN_PROGRESS ? kvf_xfer_wait(application->xfer, TEST_TIMEOUT_MS)
                                         : status;
    for (; status == KVF_IN_PROGRESS; status = kvf_xfer_test(application->xfer))
        kvf_agent_progress(application->target.agent);
    return status;
}

#define HERE(step) {#step, step, false, false}
#define THERE(step) {#step, step, true, false}
#define BETWEEN(step) {#step, step, false, true}
#define OPEN(WHERE)                                                                                \
    WHERE(create_agent), WHERE(open_descriptor), WHERE(add_backend), WHERE(register_memory)
#define MAKE_REQUEST HERE(prepare_list), THERE(prepare_list), HERE(pick_blocks)
#define END {NULL, NULL, false, false}

const struct step *steps_of(const struct plan *plan)
{
    static const struct step by_blob[] = {OPEN(HERE),        OPEN(THERE),  THERE(export_metadata),
                                          HERE(add_peer),    MAKE_REQUEST, HERE(set_notification),
                                          BETWEEN(transfer), END};
    static const struct step by_listener[] = {
        OPEN(HERE),          OPEN(THERE),  THERE(create_exchange), HERE(create_exchange),
        BETWEEN(fetch_peer), MAKE_REQUEST, BETWEEN(transfer),      END};
    static const struct step to_storage[] = {OPEN(HERE),         HERE(register_file), MAKE_REQUEST,
                                             HERE(set_deadline), HERE(transfer),      END};
    static const struct step by_store[] = {OPEN(HERE),
                                           OPEN(THERE),
                                           THERE(create_exchange),
                                           HERE(create_exchange),
                                           THERE(publish),
                                           HERE(fetch_peer),
                                           MAKE_REQUEST,
                                           BETWEEN(transfer),
                                           END};
    if (plan->uses_store)
        return by_store;
    if (plan->route == KVF_ROUTE_STORAGE)
        return to_storage;
    return plan->uses_listener ? by_listener : by_blob;
}

void object_store(const struct plan *plan, unsigned char contents[MEMORY_BYTES])
{
    static struct application application;
    application.plan = plan;
    kvf_agent *agent = application.initiator.agent = make_agent("me", NULL, plan->backend, NULL);
    register_block(agent, contents, MEMORY_BYTES);
    expect_ok(register_file(&application, &application.initiator));
    const struct kvf_desc local = block_at(contents, MEMORY_BYTES);
    expect_ok(kvf_xfer_create(agent, KVF_WRITE, KVF_MEM_DRAM, &local, "me", KVF_MEM_OBJECT,
                              &(struct kvf_desc){0, MEMORY_BYTES, FILE_ID}, 1, NULL,
                              &application.xfer));
    expect_ok(run_xfer(application.xfer));
    application_close(&application);
}

void application_close(struct application *application)
{
    expect_ok(kvf_xfer_destroy(application->xfer));
    kvf_free(application->blob);
    struct side *sides[] = {&application->target, &application->initiator};
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        kvf_list_destroy(sides[i]->list);
        kvf_exchange_destroy(sides[i]->exchange);
        kvf_agent_destroy(sides[i]->agent);
    }
}
