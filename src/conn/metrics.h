/* What connections give the telemetry: their number, and the requests that a target has served.
 *
 * A target sees no frame of a put, a get or a mapped copy. So on every route the initiator counts,
 * and sends its totals with the next tick, if the target asked for them in the handshake. */
#ifndef KVF_CONN_METRICS_H
#define KVF_CONN_METRICS_H

#include "conn/conn.h"

static inline const char *conn_peer_name(const struct conn *conn)
{
    return conn->inbound ? conn->in.name : conn->out.peer->name;
}

/* As it becomes established, and as it ceases to be. */
static inline void metrics_count_connection(struct conn *conn, bool is_established)
{
    struct traffic_sink *sink = conn->port ? conn->agent->traffic_sink : NULL;
    if (sink && is_established)
        conn->metrics_row = sink->add_connection(sink, conn_peer_name(conn), conn->inbound);
    else if (sink)
        sink->remove_connection(sink, conn->metrics_row, conn->inbound);
}

static inline uint64_t metrics_capability(const struct agent_state *target)
{
    const struct traffic_sink *sink = target->traffic_sink;
    return sink && sink->count_served ? CAPABILITY_TOTALS : 0;
}

/* With CAPABILITY_TOTALS, for a request or a stripe that has succeeded. */
void metrics_add_request(const struct request *request);
/* On each tick of an outbound connection, and before it closes. */
void metrics_send_totals(struct conn *conn);
void metrics_take_totals(struct conn *conn, const struct header *totals, struct reader *body);

#endif
