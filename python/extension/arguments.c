#include "arguments.h"

#include <string.h>

void raise_wrong_type(const char *what, const char *wanted, PyObject *object)
{
    PyObject *type_name = PyType_GetName(Py_TYPE(object));
    if (type_name) {
        PyErr_Format(PyExc_TypeError, "%s must be %s, not %U", what, wanted, type_name);
        Py_DECREF(type_name);
    }
}

bool text_read(PyObject *object, const char *what, struct text *text)
{
    PyObject *encoded = NULL;
    if (PyUnicode_Check(object)) {
        encoded = PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape");
    } else if (PyBytes_Check(object)) {
        encoded = Py_NewRef(object);
    } else {
        raise_wrong_type(what, "str or bytes", object);
    }
    if (!encoded) {
        return false;
    }
    const char *chars = PyBytes_AsString(encoded);
    if (strlen(chars) != (size_t)PyBytes_Size(encoded)) {
        PyErr_Format(PyExc_ValueError, "%s contains a NUL: %R", what, object);
        Py_DECREF(encoded);
        return false;
    }
    *text = (struct text){.chars = chars, .owner = encoded};
    return true;
}

void text_release(struct text *text)
{
    Py_CLEAR(text->owner);
}

PyObject *text_to_str(const char *chars)
{
    return PyUnicode_DecodeUTF8(chars, (Py_ssize_t)strlen(chars), "surrogateescape");
}

bool backends_read(PyObject *object, const char **backends)
{
    if (object == Py_None) {
        *backends = NULL;
        return true;
    }
    *backends = PyUnicode_AsUTF8AndSize(object, NULL);
    return *backends != NULL;
}

bool message_read(PyObject *object, Py_buffer *view)
{
    if (PyObject_CheckBuffer(object)) {
        return PyObject_GetBuffer(object, view, PyBUF_SIMPLE) == 0;
    }
    if (!PyUnicode_Check(object)) {
        raise_wrong_type("a notification", "bytes or str", object);
        return false;
    }
    Py_ssize_t length = 0;
    union {
        const char *chars;
        void *buffer;
    } utf8 = {.chars = PyUnicode_AsUTF8AndSize(object, &length)};
    return utf8.chars && PyBuffer_FillInfo(view, object, utf8.buffer, length, 1, PyBUF_SIMPLE) == 0;
}

bool argument_count_check(const char *function, Py_ssize_t given, Py_ssize_t wanted)
{
    if (given != wanted) {
        PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", function, wanted, given);
    }
    return given == wanted;
}

static bool keyword_bind(const struct signature *signature, Py_ssize_t first, PyObject *keyword,
                         PyObject *value, PyObject **bound)
{
    for (Py_ssize_t i = first; i < signature->count; i++) {
        if (PyUnicode_CompareWithASCIIString(keyword, signature->names[i]) == 0) {
            bound[i] = value;
            return true;
        }
    }
    PyErr_Format(PyExc_TypeError, "%s() got an unknown or repeated argument %R",
                 signature->function, keyword);
    return false;
}

bool arguments_bind(const struct signature *signature, PyObject *const *args, Py_ssize_t count,
                    PyObject *keywords, PyObject **bound)
{
    if (count > signature->count) {
        return argument_count_check(signature->function, count, signature->count);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        bound[i] = args[i];
    }
    Py_ssize_t keyword_count = keywords ? PyTuple_Size(keywords) : 0;
    for (Py_ssize_t i = 0; i < keyword_count; i++) {
        if (!keyword_bind(signature, count, PyTuple_GetItem(keywords, i), args[count + i], bound)) {
            return false;
        }
    }
    for (Py_ssize_t i = count; i < signature->required; i++) {
        if (!bound[i]) {
            PyErr_Format(PyExc_TypeError, "%s() lacks the argument '%s'", signature->function,
                         signature->names[i]);
            return false;
        }
    }
    return true;
}

void warn_without_raising(const char *text)
{
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyErr_WarnEx(PyExc_RuntimeWarning, text, 1) < 0) {
        PyErr_WriteUnraisable(NULL);
    }
    PyErr_Restore(type, value, traceback);
}
