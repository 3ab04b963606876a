#include "telemetry/events.h"

#include "base/util.h"

const struct event_info event_infos[EVENTS] = {
    {"agent_tx_bytes", "Bytes of finished WRITEs", "agent_tx_last_bytes"},
    {"agent_rx_bytes", "Bytes of finished READs", "agent_rx_last_bytes"},
    {"agent_tx_requests_num", "Finished WRITEs", NULL},
    {"agent_rx_requests_num", "Finished READs", NULL},
    {"agent_memory_registered", "Bytes registered", "agent_memory_registered_last_bytes"},
    {"agent_memory_deregistered", "Bytes deregistered", "agent_memory_deregistered_last_bytes"},
    {"agent_xfer_time", "Microseconds from a post to the request's end", "agent_xfer_time"},
    {"agent_xfer_post_time", "Microseconds inside a post", "agent_xfer_post_time"},
    {.name = ERROR_EVENT_PREFIX "not_posted"},
    {.name = ERROR_EVENT_PREFIX "invalid_param"},
    {.name = ERROR_EVENT_PREFIX "backend"},
    {.name = ERROR_EVENT_PREFIX "not_found"},
    {.name = ERROR_EVENT_PREFIX "mismatch"},
    {.name = ERROR_EVENT_PREFIX "not_allowed"},
    {.name = ERROR_EVENT_PREFIX "repost_active"},
    {.name = ERROR_EVENT_PREFIX "unknown"},
    {.name = ERROR_EVENT_PREFIX "not_supported"},
    {.name = ERROR_EVENT_PREFIX "remote_disconnect"},
    {.name = ERROR_EVENT_PREFIX "canceled"},
    {.name = ERROR_EVENT_PREFIX "no_telemetry"},
    {"agent_telemetry_events_dropped", "Events that an exporter lost", NULL},
    {.name = "agent_peer_bytes"},
    {.name = "kvferry_served_bytes"},
    {.name = "kvferry_served_requests"},
    {.name = "kvferry_peer_served_bytes"},
    {.name = "kvferry_peer_requests_in_flight"},
    {.name = "kvferry_peer_connections"},
    {.name = "kvferry_peer_xfer_time"},
    {.name = "kvferry_peer_errors"},
    {.name = "kvferry_spray"},
};

enum event event_for_error(kvf_status status)
{
    static const enum event events[] = {
        [-KVF_ERR_NOT_POSTED] = EVENT_NOT_POSTED,
        [-KVF_ERR_INVALID] = EVENT_INVALID_PARAM,
        [-KVF_ERR_LIMIT] = EVENT_INVALID_PARAM,
        [-KVF_ERR_NOT_FOUND] = EVENT_NOT_FOUND,
        [-KVF_ERR_MISMATCH] = EVENT_MISMATCH,
        [-KVF_ERR_CLOSED] = EVENT_NOT_ALLOWED,
        [-KVF_ERR_NAME_TAKEN] = EVENT_NOT_ALLOWED,
        [-KVF_ERR_ACTIVE] = EVENT_REPOST_ACTIVE,
        [-KVF_ERR_BUSY] = EVENT_REPOST_ACTIVE,
        [-KVF_ERR_UNSUPPORTED] = EVENT_NOT_SUPPORTED,
        [-KVF_ERR_DISCONNECTED] = EVENT_REMOTE_DISCONNECT,
        [-KVF_ERR_STALLED] = EVENT_REMOTE_DISCONNECT,
        [-KVF_ERR_CANCELED] = EVENT_CANCELED,
    };
    size_t index = (size_t)-(long)status;
    return index < COUNT_OF(events) && events[index] ? events[index] : EVENT_BACKEND;
}
