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

struct signature {
    const char *function;
    const char *names[8];
    Py_ssize_t count;
    Py_ssize_t required; /* these come first */
};

/* Sorts the arguments of a METH_FASTCALL | METH_KEYWORDS call into `bound`, as borrowed references.
 * `bound` starts with NULL for the required ones, and the defaults of the others. */
bool arguments_bind(const struct signature *signature, PyObject *const *args, Py_ssize_t count,
                    PyObject *keywords, PyObject **bound);

/* Raises TypeError("<what> must be <wanted>, not <type of object>"). */
void raise_wrong_type(const char *what, const char *wanted, PyObject *object);

/* A RuntimeWarning. A deallocator may run while an exception is pending, and cannot raise one. */
void warn_without_raising(const char *text);

#endif
