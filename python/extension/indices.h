/* Block indices, as the int64 array that the library wants. */
#ifndef KVFERRY_PYTHON_INDICES_H
#define KVFERRY_PYTHON_INDICES_H

#include "limited_api.h"

enum {
    INLINE_INDICES = 128
};

struct indices {
    const int64_t *values;
    size_t count;
    Py_buffer view; /* held when `values` points into the caller's array */
    int64_t *heap;
    int64_t inline_values[INLINE_INDICES];
};

/* Takes a one-dimensional array or a sequence. A contiguous int64 array is not copied. */
bool indices_read(PyObject *object, const char *what, struct indices *indices);
void indices_release(struct indices *indices);

#endif
