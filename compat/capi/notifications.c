#include "failure.h"
#include "handles.h"

#include <stdlib.h>
#include <string.h>

/* Bounds one call, so that a peer that never stops sending cannot hold the caller. */
#define MAX_NOTIFICATIONS_PER_CALL 65536

/* One queue for each sender, and none of them empty. */
struct capi_notifs {
    ARRAY(struct notifications) queues;
};

capi_status nixl_capi_gen_notif(struct capi_agent *agent, const char *peer, const void *message,
                                size_t length, const struct capi_options *options)
{
    REQUIRE(agent, peer);
    return REPORT(kvf_notification_send(agent->core, peer, message, length, backends_of(options)));
}

static const char *sender_of(const struct notifications *queue)
{
    return queue->items[0]->sender;
}

static struct notifications *find_queue(const struct capi_notifs *map, const char *sender)
{
    for (size_t i = 0; i < map->queues.count; i++) {
        if (strcmp(sender_of(&map->queues.items[i]), sender) == 0)
            return &map->queues.items[i];
    }
    return NULL;
}

static bool append(struct notifications *queue, struct kvf_notification *notification)
{
    if (!RESERVE_ONE_MORE(*queue))
        return false;
    queue->items[queue->count++] = notification;
    return true;
}

static bool file_under_sender(struct capi_notifs *map, struct kvf_notification *notification)
{
    struct notifications *queue = find_queue(map, notification->sender);
    if (queue)
        return append(queue, notification);
    struct notifications first = {0};
    if (!RESERVE_ONE_MORE(map->queues) || !append(&first, notification))
        return false;
    map->queues.items[map->queues.count++] = first;
    return true;
}

static capi_status fill_inbox(const char *call, struct capi_agent *agent)
{
    struct notifications *inbox = &agent->inbox;
    for (unsigned taken = 0; taken < MAX_NOTIFICATIONS_PER_CALL; taken++) {
        if (!RESERVE_ONE_MORE(*inbox))
            return NO_MEMORY_IN(call);
        kvf_status status = kvf_notification_receive(agent->core, 0, &inbox->items[inbox->count]);
        if (status)
            return status == KVF_IN_PROGRESS ? CAPI_OK : report(call, status);
        inbox->count++;
    }
    return CAPI_OK;
}

/* Notifications of other backends, or for which memory runs out, stay in the inbox in order. */
static bool move_to_map(struct notifications *inbox, const struct capi_options *options,
                        struct capi_notifs *map)
{
    bool fits = true;
    size_t kept = 0;
    for (size_t i = 0; i < inbox->count; i++) {
        struct kvf_notification *notification = inbox->items[i];
        bool wanted = !backends_of(options) || options_include(options, notification->backend);
        if (wanted && fits)
            fits = file_under_sender(map, notification);
        if (!wanted || !fits)
            inbox->items[kept++] = notification;
    }
    inbox->count = kept;
    return fits;
}

capi_status nixl_capi_get_notifs(struct capi_agent *agent, struct capi_notifs *map,
                                 const struct capi_options *options)
{
    REQUIRE(agent, map);
    pthread_mutex_lock(&agent->inbox_lock);
    capi_status status = fill_inbox(__func__, agent);
    bool fits = move_to_map(&agent->inbox, options, map);
    pthread_mutex_unlock(&agent->inbox_lock);
    return fits ? status : NO_MEMORY();
}

capi_status nixl_capi_create_notif_map(struct capi_notifs **map_out)
{
    REQUIRE(map_out);
    struct capi_notifs *map = calloc(1, sizeof *map);
    if (!map)
        return NO_MEMORY();
    *map_out = map;
    return CAPI_OK;
}

capi_status nixl_capi_notif_map_clear(struct capi_notifs *map)
{
    REQUIRE(map);
    for (size_t i = 0; i < map->queues.count; i++) {
        struct notifications *queue = &map->queues.items[i];
        for (size_t j = 0; j < queue->count; j++)
            kvf_free(queue->items[j]);
        free(queue->items);
    }
    map->queues.count = 0;
    return CAPI_OK;
}

capi_status nixl_capi_destroy_notif_map(struct capi_notifs *map)
{
    REQUIRE(map);
    nixl_capi_notif_map_clear(map);
    free(map->queues.items);
    free(map);
    return CAPI_OK;
}

capi_status nixl_capi_notif_map_size(const struct capi_notifs *map, size_t *count_out)
{
    REQUIRE(map, count_out);
    *count_out = map->queues.count;
    return CAPI_OK;
}

capi_status nixl_capi_notif_map_get_agent_at(const struct capi_notifs *map, size_t index,
                                             const char **name_out)
{
    REQUIRE(map, name_out);
    if (index >= map->queues.count)
        return OUT_OF_RANGE(index, map->queues.count);
    *name_out = sender_of(&map->queues.items[index]);
    return CAPI_OK;
}

capi_status nixl_capi_notif_map_get_notifs_size(const struct capi_notifs *map, const char *name,
                                                size_t *count_out)
{
    REQUIRE(map, name, count_out);
    const struct notifications *queue = find_queue(map, name);
    if (!queue)
        return CAPI_INVALID; /* Not logged: this is how callers ask whether anything has come. */
    *count_out = queue->count;
    return CAPI_OK;
}

capi_status nixl_capi_notif_map_get_notif(const struct capi_notifs *map, const char *name,
                                          size_t index, const void **message_out,
                                          size_t *length_out)
{
    REQUIRE(map, name, message_out, length_out);
    const struct notifications *queue = find_queue(map, name);
    if (!queue)
        return FAIL(CAPI_INVALID, "the map holds nothing from '%s'", name);
    if (index >= queue->count)
        return OUT_OF_RANGE(index, queue->count);
    *message_out = queue->items[index]->message;
    *length_out = queue->items[index]->length;
    return CAPI_OK;
}
