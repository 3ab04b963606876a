#include "indices.h"

#include "arguments.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

enum element {
    ELEMENT_UNSUPPORTED,
    ELEMENT_I8,
    ELEMENT_U8,
    ELEMENT_I16,
    ELEMENT_U16,
    ELEMENT_I32,
    ELEMENT_U32,
    ELEMENT_64, /* an unsigned value past INT64_MAX turns negative, and is refused as such */
    ELEMENT_FLOAT,
    ELEMENT_DOUBLE,
};

static enum element integer_element(Py_ssize_t bytes, bool is_signed)
{
    switch (bytes) {
    case sizeof(int8_t):
        return is_signed ? ELEMENT_I8 : ELEMENT_U8;
    case sizeof(int16_t):
        return is_signed ? ELEMENT_I16 : ELEMENT_U16;
    case sizeof(int32_t):
        return is_signed ? ELEMENT_I32 : ELEMENT_U32;
    case sizeof(int64_t):
        return ELEMENT_64;
    default:
        return ELEMENT_UNSUPPORTED;
    }
}

static enum element element_of(const Py_buffer *view)
{
    const char *code = view->format;
    if (*code == '@' || *code == '=' || *code == (PY_LITTLE_ENDIAN ? '<' : '>')) {
        code++;
    }
    if (code[0] == '\0' || code[1] != '\0') {
        return ELEMENT_UNSUPPORTED;
    }
    if (strchr("ilqbhn", *code)) {
        return integer_element(view->itemsize, true);
    }
    if (strchr("ILQBHN", *code)) {
        return integer_element(view->itemsize, false);
    }
    if (*code == 'f') {
        return ELEMENT_FLOAT;
    }
    return *code == 'd' ? ELEMENT_DOUBLE : ELEMENT_UNSUPPORTED;
}

static int64_t *reserve(struct indices *indices, size_t count)
{
    int64_t *values = indices->inline_values;
    if (count > INLINE_INDICES) {
        values = indices->heap = reallocarray(NULL, count, sizeof(*values));
        if (!values) {
            PyErr_NoMemory();
        }
    }
    indices->values = values;
    indices->count = count;
    return values;
}

/* Inlined with a constant `element`, so that each type gets a loop without a branch. */
static inline __attribute__((always_inline)) void
widen(enum element element, const char *source, Py_ssize_t stride, size_t count, int64_t *values)
{
    for (size_t i = 0; i < count; i++, source += stride) {
        int16_t half = 0;
        int32_t word = 0;
        switch (element) {
        case ELEMENT_I8:
            values[i] = (int64_t)*(const int8_t *)source;
            break;
        case ELEMENT_U8:
            values[i] = *(const uint8_t *)source;
            break;
        case ELEMENT_I16:
        case ELEMENT_U16:
            memcpy(&half, source, sizeof(half));
            values[i] = element == ELEMENT_I16 ? (int64_t)half : (int64_t)(uint16_t)half;
            break;
        case ELEMENT_I32:
        case ELEMENT_U32:
            memcpy(&word, source, sizeof(word));
            values[i] = element == ELEMENT_I32 ? (int64_t)word : (int64_t)(uint32_t)word;
            break;
        default:
            memcpy(&values[i], source, sizeof(values[i]));
        }
    }
}

/* NIXL takes arrays of floats, and np.array([]) or np.concatenate() easily makes one. */
static bool convert_floats(enum element element, const char *source, Py_ssize_t stride,
                           size_t count, const char *what, int64_t *values)
{
    const double exact_limit = 0x1p53;
    for (size_t i = 0; i < count; i++, source += stride) {
        double value = 0;
        if (element == ELEMENT_FLOAT) {
            float narrow = 0;
            memcpy(&narrow, source, sizeof(narrow));
            value = (double)narrow;
        } else {
            memcpy(&value, source, sizeof(value));
        }
        if (!(value >= -exact_limit && value <= exact_limit) || (double)(int64_t)value != value) {
            PyErr_Format(PyExc_ValueError, "%s[%zu] is not a whole number", what, i);
            return false;
        }
        values[i] = (int64_t)value;
    }
    return true;
}

static bool read_array(PyObject *array, const char *what, struct indices *indices)
{
    Py_buffer *view = &indices->view;
    if (PyObject_GetBuffer(array, view, PyBUF_RECORDS_RO) < 0) {
        return false;
    }
    if (view->ndim != 1) {
        PyErr_Format(PyExc_ValueError, "%s must have one dimension, not %d", what, view->ndim);
        return false;
    }
    enum element element = element_of(view);
    if (element == ELEMENT_UNSUPPORTED) {
        PyErr_Format(PyExc_TypeError, "%s must hold native integers, not items of format '%s'",
                     what, view->format);
        return false;
    }
    size_t count = (size_t)view->shape[0];
    Py_ssize_t stride = view->strides ? view->strides[0] : view->itemsize;
    bool contiguous = stride == view->itemsize;
    if (element == ELEMENT_64 && contiguous && (uintptr_t)view->buf % alignof(int64_t) == 0) {
        indices->values = view->buf;
        indices->count = count;
        return true;
    }
    int64_t *values = reserve(indices, count);
    if (!values) {
        return false;
    }
    if (element == ELEMENT_FLOAT || element == ELEMENT_DOUBLE) {
        return convert_floats(element, view->buf, stride, count, what, values);
    }
    if (element == ELEMENT_I32 && contiguous) {
        widen(ELEMENT_I32, view->buf, sizeof(int32_t), count, values);
    } else {
        widen(element, view->buf, stride, count, values);
    }
    return true;
}

static bool read_item(PyObject *item, const char *what, size_t position, int64_t *value)
{
    int overflow = 0;
    *value = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow) {
        PyErr_Format(PyExc_ValueError, "%s[%zu] is out of range: %R", what, position, item);
        return false;
    }
    if (*value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "%s[%zu] is not an integer: %R", what, position, item);
        return false;
    }
    return true;
}

static bool read_sequence(PyObject *sequence, const char *what, struct indices *indices)
{
    /* A snapshot, because __index__ could change a list under us. */
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) {
        return false;
    }
    size_t count = (size_t)PyTuple_Size(items);
    int64_t *values = reserve(indices, count);
    bool ok = values != NULL;
    for (size_t i = 0; ok && i < count; i++) {
        ok = read_item(PyTuple_GetItem(items, (Py_ssize_t)i), what, i, &values[i]);
    }
    Py_DECREF(items);
    return ok;
}

static bool read_any(PyObject *object, const char *what, struct indices *indices)
{
    if (PyObject_CheckBuffer(object)) {
        return read_array(object, what, indices);
    }
    /* A tensor offers no buffer, and walking it item by item is very slow. */
    if (!PyList_Check(object) && !PyTuple_Check(object) &&
        PyObject_HasAttrString(object, "__array__")) {
        PyObject *array = PyObject_CallMethod(object, "__array__", NULL);
        bool ok = array && read_array(array, what, indices);
        Py_XDECREF(array);
        return ok;
    }
    if (PySequence_Check(object)) {
        return read_sequence(object, what, indices);
    }
    raise_wrong_type(what, "an array or a sequence of integers", object);
    return false;
}

bool indices_read(PyObject *object, const char *what, struct indices *indices)
{
    indices->view.obj = NULL;
    indices->heap = NULL;
    if (!read_any(object, what, indices)) {
        indices_release(indices);
        return false;
    }
    return true;
}

void indices_release(struct indices *indices)
{
    PyBuffer_Release(&indices->view);
    free(indices->heap);
}
