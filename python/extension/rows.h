/* Descriptors, which Python hands over as packed rows of 64-bit words. */
#ifndef KVFERRY_PYTHON_ROWS_H
#define KVFERRY_PYTHON_ROWS_H

#include "limited_api.h"

struct rows {
    Py_buffer view;
    size_t count;
};

/* Borrows a contiguous buffer, without a copy, until rows_release(). */
bool rows_read(PyObject *object, size_t row_bytes, struct rows *rows);
void rows_release(struct rows *rows);

PyObject *rows_pack(PyObject *module, PyObject *args);

#endif
