#include "deadline.h"

#include <math.h>
#include <time.h>

enum {
    SLICE_MS = 100
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + ((double)time.tv_nsec / 1e9);
}

bool deadline_read(PyObject *timeout, struct deadline *deadline)
{
    if (timeout == Py_None) {
        deadline->at = HUGE_VAL;
        return true;
    }
    /* PyFloat_AsDouble() would allocate a float for an int. */
    double seconds = PyLong_Check(timeout) ? PyLong_AsDouble(timeout) : PyFloat_AsDouble(timeout);
    if (PyErr_Occurred()) {
        return false;
    }
    if (!(seconds >= 0)) {
        PyErr_Format(PyExc_ValueError, "timeout must be None or at least 0, not %R", timeout);
        return false;
    }
    deadline->at = now() + seconds;
    return true;
}

int64_t deadline_slice_ms(const struct deadline *deadline)
{
    double left_ms = (deadline->at - now()) * 1e3;
    if (left_ms <= 0) {
        return 0;
    }
    return left_ms >= SLICE_MS ? SLICE_MS : (int64_t)left_ms + 1;
}
