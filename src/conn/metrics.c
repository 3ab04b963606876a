#include "conn/metrics.h"

#include "conn/internal.h"

void metrics_add_request(const struct request *request)
{
    struct conn *conn = request->conn;
    const struct plan *plan = &request->plan;
    struct request_totals *totals = conn->out.unsent_totals[request->op];
    uint64_t direct_bytes = min_u64(request->direct_bytes, plan->bytes);
    totals[request->route].bytes += direct_bytes;
    totals[framed_route(request->route)].bytes += plan->bytes - direct_bytes;
    /* The first stripe stands for the request. It runs again, with no bytes, to notify. */
    totals[request->route].requests +=
        !request->parent || (plan->segments == request->parent->plan.segments && plan->bytes);
    conn_request_tick(conn);
}

/* A peer that came when every row was in use takes one that has been left since. */
static void seek_own_row(struct conn *conn)
{
    if (conn->metrics_row != OTHERS_ROW)
        return;
    metrics_count_connection(conn, false);
    metrics_count_connection(conn, true);
}

/* Returns false when the channel is full. */
static bool send_totals(struct conn *conn, kvf_op op, size_t route)
{
    struct request_totals *totals = &conn->out.unsent_totals[op][route];
    struct header header = {.kind = MESSAGE_TOTALS,
                            .code = (uint16_t)route,
                            .count = op,
                            .tag = totals->requests,
                            .value = totals->bytes};
    if ((totals->requests || totals->bytes) && !conn_send_message(conn, &header, NULL, 0))
        return false;
    *totals = (struct request_totals){0};
    return true;
}

void metrics_send_totals(struct conn *conn)
{
    if (!conn_is_established(conn) || !conn->port || conn->out.got_goodbye)
        return;
    seek_own_row(conn);
    if (!(conn->capabilities & CAPABILITY_TOTALS))
        return;
    for (size_t i = 0; i < 2 * ROUTE_COUNT && conn_is_established(conn); i++) {
        if (!send_totals(conn, (kvf_op)(i % 2), i / 2)) {
            conn_request_tick(conn);
            return;
        }
    }
}

void metrics_take_totals(struct conn *conn, const struct header *totals, struct reader *body)
{
    (void)body;
    if (!(conn->capabilities & CAPABILITY_TOTALS) || totals->code >= ROUTE_COUNT ||
        totals->count > KVF_WRITE) {
        conn_malformed(conn, "totals were not asked for, or are of no known route or operation");
        return;
    }
    seek_own_row(conn);
    struct traffic_sink *sink = conn->agent->traffic_sink;
    sink->count_served(sink, conn->metrics_row, (kvf_route)totals->code, (kvf_op)totals->count,
                       (struct request_totals){totals->tag, totals->value});
}
