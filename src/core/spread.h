/* A large request in parts, each on another worker. Its notification follows them all, on the lane
 * that the whole would have taken, and so keeps its order with others. */
#ifndef KVF_CORE_SPREAD_H
#define KVF_CORE_SPREAD_H

#include "core/xfer.h"

#define MOST_PARTS 8

/* Sets xfer->spread, unless the request is better kept whole. xfer->lane is among the lanes. The
 * plan needs room for MOST_PARTS more segments, since a long one may be cut. */
kvf_status spread_prepare(kvf_xfer *xfer, struct lane *lanes, unsigned lane_count);

/* Ends with a call of the whole job's `finish`. */
void spread_start(struct spread *spread);
void spread_cancel(struct spread *spread);

/* Both take NULL. */
bool spread_is_fenced(const struct spread *spread);
void spread_forget_jobs(const struct spread *spread); /* as fence_forget_job() */

#endif
