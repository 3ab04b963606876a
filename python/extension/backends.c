#include "backends.h"

PyObject *backend_describe(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t index = 0;
    if (!PyArg_ParseTuple(args, "n", &index)) {
        return NULL;
    }
    struct kvf_backend_info info = {.size = sizeof(info)};
    PyThreadState *thread = PyEval_SaveThread(); /* the first call loads the plugins */
    kvf_status status = kvf_backend_describe((size_t)index, &info);
    PyEval_RestoreThread(thread);
    if (status == KVF_ERR_NOT_FOUND) {
        Py_RETURN_NONE;
    }
    if (status != KVF_OK) {
        return PyErr_Format(PyExc_RuntimeError, "cannot list the backends: %s", kvf_last_error());
    }
    return Py_BuildValue("ssszIN", info.name, info.summary ? info.summary : "",
                         info.version ? info.version : "", info.unavailable, info.mem_types,
                         PyBool_FromLong(info.is_preferred != 0));
}

PyObject *backend_option(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *backend = NULL;
    Py_ssize_t index = 0;
    if (!PyArg_ParseTuple(args, "sn", &backend, &index)) {
        return NULL;
    }
    struct kvf_option_info info = {.size = sizeof(info)};
    kvf_status status = kvf_backend_option(backend, (size_t)index, &info);
    if (status != KVF_OK) {
        Py_RETURN_NONE; /* past the end, or the backend is missing or cannot be used */
    }
    return Py_BuildValue("ssss", info.name, info.default_value, info.accepts, info.help);
}
