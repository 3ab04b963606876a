#include "regions.h"

#include "pins.h"
#include "storage.h"

/* Pins first, so that the memory is at no moment registered without its owner. */
static PyObject *register_pinned(struct agent *agent, kvf_mem_type type, const struct rows *rows,
                                 const struct kvf_register_opts *opts, PyObject *owners,
                                 PyObject *token)
{
    PyObject *keys = pins_keys(type, rows);
    if (!keys || !pins_add(agent, keys, owners, token)) {
        Py_XDECREF(keys);
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_memory_register(agent->handle, type, rows->view.buf, rows->count, opts);
    PyEval_RestoreThread(thread);
    PyObject *result = agent_result(agent, status);
    if (!result) {
        PyObject *error[3];
        PyErr_Fetch(&error[0], &error[1], &error[2]);
        pins_remove(agent, keys, token);
        PyErr_Restore(error[0], error[1], error[2]);
    }
    Py_DECREF(keys);
    return result;
}

PyObject *regions_register(struct agent *agent, PyObject *args)
{
    int type = 0;
    PyObject *rows_object = NULL;
    PyObject *names = NULL;
    int read_only = 0;
    PyObject *owners = Py_None;
    PyObject *token = Py_None;
    struct kvf_register_opts opts = {.size = sizeof(opts)};
    struct rows rows;
    if (!agent_check_usable(agent) ||
        !PyArg_ParseTuple(args, "iOz|O!pOO", &type, &rows_object, &opts.backends, &PyTuple_Type,
                          &names, &read_only, &owners, &token) ||
        !rows_read(rows_object, sizeof(struct kvf_desc), &rows)) {
        return NULL;
    }
    opts.flags = read_only ? KVF_REGISTER_READ_ONLY : 0;
    names = names && PyTuple_Size(names) ? names : NULL;
    opts.names = names ? names_read(agent, names, rows.count) : NULL;
    PyObject *result = NULL;
    if (!names || opts.names) {
        result = register_pinned(agent, (kvf_mem_type)type, &rows, &opts, owners, token);
    }
    PyMem_Free((void *)opts.names);
    rows_release(&rows);
    return result;
}

PyObject *regions_deregister(struct agent *agent, PyObject *args)
{
    int type = 0;
    PyObject *rows_object = NULL;
    PyObject *token = Py_None;
    struct rows rows;
    if (!agent_check_usable(agent) ||
        !PyArg_ParseTuple(args, "iO|O", &type, &rows_object, &token) ||
        !rows_read(rows_object, sizeof(struct kvf_desc), &rows)) {
        return NULL;
    }
    PyObject *keys = pins_keys((kvf_mem_type)type, &rows);
    kvf_status status = KVF_OK;
    if (keys && (token == Py_None || pins_exist(agent, keys, token))) {
        PyThreadState *thread = PyEval_SaveThread();
        status =
            kvf_memory_deregister(agent->handle, (kvf_mem_type)type, rows.view.buf, rows.count);
        PyEval_RestoreThread(thread);
        if (status == KVF_OK) {
            pins_remove(agent, keys, token);
        }
    }
    rows_release(&rows);
    PyObject *result = keys ? agent_result(agent, status) : NULL;
    Py_XDECREF(keys);
    return result;
}

bool selection_read(PyObject *args, struct selection *selection)
{
    int type = 0;
    PyObject *rows_object = NULL;
    int with_addresses = 0;
    struct kvf_metadata_opts *opts = &selection->opts;
    *selection = (struct selection){.opts = {.size = sizeof(*opts)}};
    if (!PyArg_ParseTuple(args, "iOpz", &type, &rows_object, &with_addresses, &opts->backends)) {
        return false;
    }
    if (rows_object != Py_None) {
        if (!rows_read(rows_object, sizeof(struct kvf_desc), &selection->rows)) {
            return false;
        }
        opts->flags |= KVF_METADATA_PARTIAL;
        opts->type = (kvf_mem_type)type;
        opts->regions = selection->rows.view.buf;
        opts->region_count = selection->rows.count;
    }
    if (!with_addresses) {
        opts->flags |= KVF_METADATA_NO_ADDRESSES;
    }
    return true;
}

PyObject *regions_export_metadata(struct agent *agent, PyObject *args)
{
    struct selection selection;
    if (!agent_check_usable(agent) || !selection_read(args, &selection)) {
        return NULL;
    }
    void *blob = NULL;
    size_t length = 0;
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_metadata_export(agent->handle, &selection.opts, &blob, &length);
    PyEval_RestoreThread(thread);
    rows_release(&selection.rows);
    if (status != KVF_OK) {
        return agent_raise_last(agent, status);
    }
    PyObject *bytes = PyBytes_FromStringAndSize(blob, (Py_ssize_t)length);
    kvf_free(blob);
    return bytes;
}
