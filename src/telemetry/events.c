#include "telemetry/events.h"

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
    {"agent_peer_bytes", "Bytes of finished requests, by peer, route and direction", NULL},
    {.name = "kvferry_spray"},
};

enum event event_for_error(kvf_status status)
{
    switch (status) {
    case KVF_ERR_NOT_POSTED:
        return EVENT_NOT_POSTED;
    case KVF_ERR_INVALID:
    case KVF_ERR_LIMIT:
        return EVENT_INVALID_PARAM;
    case KVF_ERR_NOT_FOUND:
        return EVENT_NOT_FOUND;
    case KVF_ERR_MISMATCH:
        return EVENT_MISMATCH;
    case KVF_ERR_CLOSED:
    case KVF_ERR_NAME_TAKEN:
        return EVENT_NOT_ALLOWED;
    case KVF_ERR_ACTIVE:
    case KVF_ERR_BUSY:
        return EVENT_REPOST_ACTIVE;
    case KVF_ERR_UNSUPPORTED:
        return EVENT_NOT_SUPPORTED;
    case KVF_ERR_DISCONNECTED:
    case KVF_ERR_STALLED:
        return EVENT_REMOTE_DISCONNECT;
    case KVF_ERR_CANCELED:
        return EVENT_CANCELED;
    default:
        return EVENT_BACKEND;
    }
}
