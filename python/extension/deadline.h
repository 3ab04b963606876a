/* Cuts a wait into slices, between which Python can run its signal handlers. */
#ifndef KVFERRY_PYTHON_DEADLINE_H
#define KVFERRY_PYTHON_DEADLINE_H

#include "limited_api.h"

struct deadline {
    double at; /* in seconds of CLOCK_MONOTONIC */
};

/* Takes seconds from now, or None for no limit. */
bool deadline_read(PyObject *timeout, struct deadline *deadline);

/* How long to block next. Zero once the deadline has passed. */
int64_t deadline_slice_ms(const struct deadline *deadline);

#endif
