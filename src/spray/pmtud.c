/* Path MTU discovery by padded PINGs (DPLPMTUD, RFC 8899). It needs no ICMP. */
#include "spray/engine.h"

#define MAX_PROBES 3
#define SEARCH_RESOLUTION_BYTES 16
#define BLACK_HOLE_LOSSES 64
#define RETRY_NS (60000 * MS)

static void set_pmtu(struct spray_conn *conn, uint32_t size)
{
    struct sender *sender = &conn->sender;
    conn->pmtud.pmtu = size;
    conn->pmtud.full_losses = 0;
    conn->rtt.min_rtt[1] = (struct windowed_min){0};
    rtt_update_signals(conn, (uint64_t)sender->signals.now);
}

void pmtud_restart(struct spray_conn *conn, uint32_t known_size)
{
    uint32_t largest = conn->config.max_pmtu;
    conn->pmtud = (struct pmtud){.pmtu = conn->pmtud.pmtu,
                                 .is_wanted = conn->pmtud.is_wanted,
                                 .too_large = largest + 1,
                                 .probe_size = largest > known_size ? largest : 0};
    if (known_size != conn->pmtud.pmtu)
        set_pmtu(conn, known_size);
}

/* Returns a probe size that fits rwnd, once. The search itself resumes when rwnd has grown. */
static uint32_t interim_probe(struct pmtud *pmtud, uint32_t size)
{
    if (pmtud->interim_probe_size || size < 2 * pmtud->pmtu)
        return 0;
    pmtud->interim_probe_size = size;
    return size;
}

uint32_t pmtud_next_probe(struct spray_conn *conn, uint64_t now_ns)
{
    struct pmtud *pmtud = &conn->pmtud;
    if (!pmtud->probe_size && pmtud->retry_ns && now_ns > pmtud->retry_ns)
        pmtud_restart(conn, pmtud->pmtu);
    if (!pmtud->probe_size || pmtud->probe_in_flight || !pmtud->is_wanted)
        return 0;
    /* Probes do not count against cwnd, so those of many senders could overflow the receiver. */
    if (pmtud->probe_size > conn->sender.rwnd)
        return interim_probe(pmtud, conn->sender.rwnd / 2);
    pmtud->probe_in_flight = true;
    pmtud->retry_ns = now_ns + RETRY_NS;
    return pmtud->probe_size;
}

void pmtud_probe_ended(struct spray_conn *conn, uint32_t size, bool arrived)
{
    struct pmtud *pmtud = &conn->pmtud;
    if (arrived && size == pmtud->interim_probe_size && size > pmtud->pmtu &&
        size < pmtud->probe_size)
        set_pmtu(conn, size);
    if (size != pmtud->probe_size)
        return;
    pmtud->probe_in_flight = false;
    if (!arrived && ++pmtud->probe_losses < MAX_PROBES)
        return;
    if (arrived)
        set_pmtu(conn, size);
    else
        pmtud->too_large = size;
    pmtud->probe_losses = 0;
    uint32_t span = pmtud->too_large - pmtud->pmtu;
    pmtud->probe_size = span > SEARCH_RESOLUTION_BYTES ? pmtud->pmtu + span / 2 : 0;
}

/* Black hole detection. A dead peer does not trigger it, since only an ACK can prove a loss. */
void pmtud_data_ended(struct spray_conn *conn, uint32_t length, bool arrived)
{
    struct pmtud *pmtud = &conn->pmtud;
    if (length + DATA_HEADER_BYTES <= conn->config.base_pmtu ||
        pmtud->pmtu == conn->config.base_pmtu)
        return;
    if (!arrived)
        pmtud->max_lost_length =
            pmtud->full_losses++ ? (uint32_t)max_u64(pmtud->max_lost_length, length) : length;
    else if (length >= pmtud->max_lost_length)
        pmtud->full_losses = 0;
    if (pmtud->full_losses == BLACK_HOLE_LOSSES)
        pmtud_restart(conn, conn->config.base_pmtu);
}

void spray_set_max_pmtu(struct spray_conn *conn, uint32_t bytes)
{
    conn->config.max_pmtu = (uint32_t)max_u64(bytes, conn->config.base_pmtu);
    pmtud_restart(conn, (uint32_t)min_u64(conn->pmtud.pmtu, conn->config.max_pmtu));
}
