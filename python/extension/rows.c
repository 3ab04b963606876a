#include "rows.h"

#include <stdalign.h>
#include <string.h>

enum {
    MAX_COLUMNS = sizeof(struct kvf_strided_desc) / sizeof(uint64_t)
};

bool rows_read(PyObject *object, size_t row_bytes, struct rows *rows)
{
    if (PyObject_GetBuffer(object, &rows->view, PyBUF_SIMPLE) < 0) {
        return false;
    }
    size_t bytes = (size_t)rows->view.len;
    if (bytes % row_bytes != 0 || (bytes && (uintptr_t)rows->view.buf % alignof(uint64_t) != 0)) {
        PyErr_Format(PyExc_ValueError, "descriptors must be aligned rows of %zu bytes", row_bytes);
        PyBuffer_Release(&rows->view);
        return false;
    }
    rows->count = bytes / row_bytes;
    return true;
}

void rows_release(struct rows *rows)
{
    PyBuffer_Release(&rows->view);
}

static bool word_read(PyObject *item, Py_ssize_t row, uint64_t *word)
{
    PyObject *integer = PyNumber_Index(item);
    if (!integer) {
        PyErr_Format(PyExc_TypeError, "descriptor %zd holds %R, which is not an integer", row,
                     item);
        return false;
    }
    *word = PyLong_AsUnsignedLongLong(integer);
    Py_DECREF(integer);
    if (*word == UINT64_MAX && PyErr_Occurred()) {
        PyErr_Clear();
        PyErr_Format(PyExc_OverflowError, "descriptor %zd holds %R, which is outside 0 to 2**64-1",
                     row, item);
        return false;
    }
    return true;
}

static bool row_pack(PyObject *tuple, Py_ssize_t row, Py_ssize_t width, Py_ssize_t columns,
                     char *packed)
{
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != width) {
        PyErr_Format(PyExc_ValueError, "descriptor %zd is not a tuple of %zd: %R", row, width,
                     tuple);
        return false;
    }
    uint64_t words[MAX_COLUMNS];
    for (Py_ssize_t column = 0; column < columns; column++) {
        if (!word_read(PyTuple_GetItem(tuple, column), row, &words[column])) {
            return false;
        }
    }
    memcpy(packed, words, (size_t)columns * sizeof(words[0]));
    return true;
}

PyObject *rows_pack(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *sequence = NULL;
    Py_ssize_t width = 0;
    Py_ssize_t columns = 0;
    if (!PyArg_ParseTuple(args, "Onn", &sequence, &width, &columns)) {
        return NULL;
    }
    if (columns < 1 || columns > width || columns > MAX_COLUMNS) {
        return PyErr_Format(PyExc_ValueError, "cannot pack %zd of %zd columns", columns, width);
    }
    /* A snapshot, because __index__ could change a list under us. */
    PyObject *tuples = PySequence_Tuple(sequence);
    if (!tuples) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_Size(tuples);
    Py_ssize_t row_bytes = columns * (Py_ssize_t)sizeof(uint64_t);
    PyObject *packed = PyByteArray_FromStringAndSize(NULL, count * row_bytes);
    for (Py_ssize_t row = 0; packed && row < count; row++) {
        char *destination = PyByteArray_AsString(packed) + (row * row_bytes);
        if (!row_pack(PyTuple_GetItem(tuples, row), row, width, columns, destination)) {
            Py_CLEAR(packed);
        }
    }
    Py_DECREF(tuples);
    return packed;
}
