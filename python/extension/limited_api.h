/* Python's limited API, with which one binary serves 3.11 and later, and helpers for it. */
#ifndef KVFERRY_PYTHON_LIMITED_API_H
#define KVFERRY_PYTHON_LIMITED_API_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <kvferry/kvferry.h>

#include <stdbool.h>

/* Method tables hold every signature under one type. */
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Slot tables hold functions as object pointers, which ISO C leaves to the platform. */
#define AS_SLOT(function) (__extension__(void *)(function))

/* The last step in deallocating an instance of a heap type. */
static inline void object_free(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF((PyObject *)type);
}

#endif
