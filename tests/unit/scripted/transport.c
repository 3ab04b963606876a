#include "scripted/transport.h"

#include "base/list.h"
#include "support/testing.h"

struct script_channel {
    struct list node;
    kvf_link *conn;
    struct script_channel *other;
    struct script_frame filling;
};

struct script_port {
    kvf_port *host;
};

struct script script;
const struct kvf_backend_ops *offered_backend;
static struct list channels;
static kvf_port *last_called;
static struct script_channel *last_opened;

struct script_frame script_take(size_t index)
{
    require(index < script.frame_count);
    struct script_frame frame = script.frames[index];
    memmove(script.frames + index, script.frames + index + 1,
            (--script.frame_count - index) * sizeof frame);
    return frame;
}

void script_deliver(struct script_frame frame)
{
    kvf_link_receive(frame.to->conn, frame.data, frame.length);
    free(frame.data);
}

kvf_link *script_receiver(const struct script_frame *frame)
{
    return frame->to->conn;
}

void script_complete(kvf_status status)
{
    require(script.batch_count);
    struct kvf_direct_batch *batch = script.batches[0].batch;
    memmove(script.batches, script.batches + 1, --script.batch_count * sizeof script.batches[0]);
    for (size_t i = 0; !status && i < batch->count; i++) {
        void *remote = (void *)(uintptr_t)batch->remote[i];
        void *to = batch->op == KVF_WRITE ? remote : batch->local[i];
        const void *from = batch->op == KVF_WRITE ? batch->local[i] : remote;
        if (script.copy)
            script.copy(to, from, batch->lengths[i]);
        else
            memcpy(to, from, batch->lengths[i]);
    }
    kvf_set_error("the NIC gave up");
    kvf_direct_done(batch, status);
}

void script_reroute(void)
{
    kvf_link_reroute(last_opened->conn, "the path has died");
}

void script_cut(void)
{
    LIST_FOR_EACH (node, &channels)
        kvf_link_break(CONTAINER_OF(node, struct script_channel, node)->conn, KVF_ERR_DISCONNECTED,
                       "the cable was cut");
}

void script_cut_for_sender(const struct script_frame *frame)
{
    kvf_link_break(frame->to->other->conn, KVF_ERR_DISCONNECTED, "the cable was cut");
}

void script_cut_for_receiver(const struct script_frame *frame, kvf_status status)
{
    kvf_link_break(frame->to->conn, status, "a receive failed");
}

static kvf_status port_open(void *backend, kvf_port *host, void **state_out,
                            struct kvf_bytes *address_out)
{
    (void)backend;
    struct script_port *port = malloc(sizeof *port);
    require(port);
    port->host = host;
    *state_out = port;
    *address_out = (struct kvf_bytes){port, sizeof *port};
    return KVF_OK;
}

static void port_close(void *port)
{
    while (script.batch_count)
        script_complete(KVF_ERR_CANCELED);
    free(port);
}

static struct script_channel *channel_new(void)
{
    struct script_channel *channel = calloc(1, sizeof *channel);
    require(channel);
    list_append(&channels, &channel->node);
    script.channels++;
    script.channels_opened++;
    return channel;
}

void script_add_pending_conn(void)
{
    struct script_channel *channel = channel_new();
    expect_ok(kvf_port_accept(last_called, channel, &channel->conn));
    kvf_link_ready(channel->conn, &script.traits);
}

static kvf_status connect_to(void *port, struct kvf_bytes address, kvf_link *conn,
                             void **channel_out)
{
    (void)port;
    struct script_port target;
    memcpy(&target, address.data, sizeof target);
    struct script_channel *near = channel_new();
    struct script_channel *far = channel_new();
    last_called = target.host;
    last_opened = near;
    near->conn = conn;
    near->other = far;
    far->other = near;
    expect_ok(kvf_port_accept(target.host, far, &far->conn));
    kvf_link_ready(far->conn, &script.traits);
    kvf_link_ready(near->conn, &script.traits);
    *channel_out = near;
    return KVF_OK;
}

/* What it has sent still arrives, and the other side is not told. */
static void disconnect(void *state, bool abandon)
{
    (void)abandon;
    struct script_channel *channel = state;
    for (size_t i = script.frame_count; i--;) {
        if (script.frames[i].to == channel)
            free(script_take(i).data);
    }
    if (channel->other)
        channel->other->other = NULL;
    list_remove(&channel->node);
    script.channels--;
    free(channel->filling.data);
    free(channel);
}

static void *frame_begin(void *state, size_t capacity, bool ordered)
{
    struct script_channel *channel = state;
    require(capacity <= KVF_FRAME_BYTES(script.traits.payload_bytes));
    free(channel->filling.data);
    channel->filling = (struct script_frame){channel->other, ordered, capacity, malloc(capacity)};
    return channel->filling.data;
}

static void frame_send(void *state, size_t length)
{
    struct script_channel *channel = state;
    struct script_frame frame = channel->filling;
    require(length && length <= frame.length && script.frame_count < MAX_PENDING);
    if (!frame.to)
        return;
    /* Cut to size, so that the sanitizer sees a read past its end. */
    frame.data = realloc(channel->filling.data, length);
    frame.length = length;
    channel->filling.data = NULL;
    script.frames[script.frame_count++] = frame;
}

static bool holds(const struct kvf_desc *region, uint64_t address, size_t length)
{
    return address >= region->address && address + length <= region->address + region->length;
}

/* A handle, and a key too, is the region's descriptor. */
static void direct_post(void *channel, struct kvf_direct_batch *batch)
{
    (void)channel;
    struct kvf_desc remote;
    require(batch->remote_key.length == sizeof remote && batch->count <= KVF_MAX_DIRECT_BLOCKS);
    memcpy(&remote, batch->remote_key.data, sizeof remote);
    for (size_t i = 0; i < batch->count; i++) {
        require(holds(batch->local_handle, (uintptr_t)batch->local[i], batch->lengths[i]));
        require(holds(&remote, batch->remote[i], batch->lengths[i]));
    }
    if (++script.posts == script.failing_post)
        kvf_direct_done(batch, KVF_FAIL(KVF_ERR_BACKEND, "the send queue is full"));
    else
        script.batches[script.batch_count++] = (struct script_batch){batch, false};
}

static void direct_flush(void *channel, struct kvf_direct_batch *batch)
{
    (void)channel;
    script.flushes++;
    script.batches[script.batch_count++] = (struct script_batch){batch, true};
}

static kvf_status open_backend(const kvf_options *options, void **backend_out)
{
    if (!script.channels)
        list_init(&channels);
    script.traits.window = (uint32_t)kvf_option_number(options, "window");
    *backend_out = &script;
    return KVF_OK;
}

static void close_backend(void *backend)
{
    (void)backend;
}

static kvf_status memory_register(void *backend, const struct kvf_memory *memory, void **handle_out,
                                  struct kvf_bytes *key_out)
{
    (void)backend;
    struct kvf_desc *handle = malloc(sizeof *handle);
    require(handle);
    *handle = memory->desc;
    *handle_out = handle;
    bool keyed = !script.gives_key || script.gives_key(memory);
    *key_out = (struct kvf_bytes){handle, keyed ? sizeof *handle : 0};
    script.registrations++;
    return KVF_OK;
}

static void memory_deregister(void *backend, void *handle)
{
    (void)backend;
    for (size_t i = 0; i < script.batch_count; i++)
        require(script.batches[i].batch->local_handle != handle);
    script.registrations--;
    free(handle);
}

static const struct kvf_option_spec options[] = {
    {"window", "16", "1 to 64", "Frames in flight"},
    {NULL, NULL, NULL, NULL},
};

static const struct kvf_carrier_ops transport = {
    .size = sizeof transport,
    .port_open = port_open,
    .port_close = port_close,
    .connect = connect_to,
    .disconnect = disconnect,
    .frame_begin = frame_begin,
    .frame_send = frame_send,
    .direct_post = direct_post,
    .direct_flush = direct_flush,
};

const struct kvf_backend_ops script_backend = {
    .size = sizeof script_backend,
    .mem_types = 1U << KVF_MEM_DRAM,
    .name = "SCRIPT",
    .summary = "Moves when it is told to",
    .options = options,
    .carrier = &transport,
    .open = open_backend,
    .close = close_backend,
    .memory_register = memory_register,
    .memory_deregister = memory_deregister,
};
