/* Reads scalar arguments. Each function returns false with an exception set. */
#ifndef KVFERRY_PYTHON_ARGUMENTS_H
#define KVFERRY_PYTHON_ARGUMENTS_H

#include "limited_api.h"

/* A name as a C string. It stays valid, without the GIL too, until text_release(). */
struct text {
    const char *chars;
    PyObject *owner;
};

/* Takes str or bytes. */
bool text_read(PyObject *object, const char *what, struct text *text);
void text_release(struct text *text);

/* The inverse of text_read(), for names that need not be UTF-8. */
PyObject *text_to_str(const char *chars);

/* Takes str, or None for NULL. The result lives as long as the object. */
bool backends_read(PyObject *object, const char **backends);

/* Takes str or a contiguous buffer. The caller releases the view. */
bool message_read(PyObject *object, Py_buffer *view);

bool argument_count_check(const char *function, Py_ssize_t given, Py_ssize_t wanted);

/* Raises TypeError("<what> must be <wanted>, not <type of object>"). */
void raise_wrong_type(const char *what, const char *wanted, PyObject *object);

#endif
