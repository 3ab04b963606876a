/* What telemetry counts. The numbers are NIXL's, and appear in the ring file. */
#ifndef KVF_TELEMETRY_EVENTS_H
#define KVF_TELEMETRY_EVENTS_H

#include <kvferry/kvferry.h>

enum event {
    EVENT_TX_BYTES,
    EVENT_RX_BYTES,
    EVENT_TX_REQUESTS,
    EVENT_RX_REQUESTS,
    EVENT_MEMORY_REGISTERED,
    EVENT_MEMORY_DEREGISTERED,
    EVENT_XFER_TIME,
    EVENT_POST_TIME,
    EVENT_NOT_POSTED,
    EVENT_INVALID_PARAM,
    EVENT_BACKEND,
    EVENT_NOT_FOUND,
    EVENT_MISMATCH,
    EVENT_NOT_ALLOWED,
    EVENT_REPOST_ACTIVE,
    EVENT_UNKNOWN,
    EVENT_NOT_SUPPORTED,
    EVENT_REMOTE_DISCONNECT,
    EVENT_CANCELED,
    EVENT_NO_TELEMETRY,
    EVENT_DROPPED,
    /* Ours; never in the ring file. */
    EVENT_PEER_BYTES,
    EVENT_SERVED_BYTES,
    EVENT_SERVED_REQUESTS,
    EVENT_PEER_SERVED_BYTES,
    EVENT_PEER_IN_FLIGHT,
    EVENT_PEER_CONNECTIONS,
    EVENT_PEER_XFER_TIME,
    EVENT_PEER_ERRORS,
    EVENT_SPRAY,
    EVENTS
};

_Static_assert(EVENTS <= 32, "each has a bit in a mask");

#define FIRST_ERROR_EVENT EVENT_NOT_POSTED
#define LAST_ERROR_EVENT EVENT_NO_TELEMETRY
#define ERROR_EVENT_PREFIX "agent_err_"

struct event_info {
    const char *name;
    const char *help;  /* NULL for those with families of their own */
    const char *gauge; /* NULL, or the metric for its latest value */
};

extern const struct event_info event_infos[EVENTS];

enum event event_for_error(kvf_status status);

#endif
