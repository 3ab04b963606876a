#include "storage.h"

#include <stdio.h>
#include <string.h>

static const char *name_read(const struct agent *agent, PyObject *tuple, size_t index)
{
    char *chars = NULL;
    Py_ssize_t length = 0;
    PyObject *name = PyTuple_GetItem(tuple, (Py_ssize_t)index);
    if (!name || PyBytes_AsStringAndSize(name, &chars, &length) != 0) {
        return NULL;
    }
    if (strlen(chars) != (size_t)length) {
        char text[96];
        (void)snprintf(text, sizeof(text), "name %zu has a NUL, which no path or key can", index);
        agent_raise(agent, KVF_ERR_INVALID, text);
        return NULL;
    }
    return chars;
}

const char **names_read(const struct agent *agent, PyObject *tuple, size_t count)
{
    const char **names = (const char **)PyMem_Calloc(count, sizeof(*names));
    if (!names) {
        PyErr_NoMemory();
    }
    for (size_t i = 0; names && i < count; i++) {
        names[i] = name_read(agent, tuple, i);
        if (!names[i]) {
            PyMem_Free((void *)names);
            return NULL;
        }
    }
    return names;
}

static PyObject *answers_to_list(const struct kvf_stored *answers, size_t count)
{
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        const struct kvf_stored *answer = &answers[i];
        PyObject *item = answer->exists ? Py_BuildValue("KLI", (unsigned long long)answer->length,
                                                        (long long)answer->modified_s, answer->mode)
                                        : Py_NewRef(Py_None);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

PyObject *storage_query(struct agent *agent, PyObject *args)
{
    int type = 0;
    PyObject *tuple = NULL;
    const char *backends = NULL;
    if (!agent_check_usable(agent) ||
        !PyArg_ParseTuple(args, "iO!z", &type, &PyTuple_Type, &tuple, &backends)) {
        return NULL;
    }
    size_t count = (size_t)PyTuple_Size(tuple);
    struct kvf_stored *answers = PyMem_Calloc(count, sizeof(*answers));
    if (!answers) {
        return PyErr_NoMemory();
    }
    PyObject *result = NULL;
    const char **names = names_read(agent, tuple, count);
    if (names) {
        PyThreadState *thread = PyEval_SaveThread();
        kvf_status status =
            kvf_storage_query(agent->handle, (kvf_mem_type)type, names, count, backends, answers);
        PyEval_RestoreThread(thread);
        result =
            status == KVF_OK ? answers_to_list(answers, count) : agent_raise_last(agent, status);
    }
    PyMem_Free((void *)names);
    PyMem_Free(answers);
    return result;
}
