#include "pins.h"

#include "arguments.h"

/* A key of `pinned` is (memory type, address, length, device). */
static uint64_t field(PyObject *key, Py_ssize_t index)
{
    return PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(key, index));
}

/* Steps through the GPU buffers, as PyDict_Next() does through all. */
static bool next_on_gpu(PyObject *pinned, Py_ssize_t *position, PyObject **key, PyObject **owners)
{
    while (PyDict_Next(pinned, position, key, owners)) {
        if (field(*key, 0) == KVF_MEM_VRAM) {
            return true;
        }
    }
    return false;
}

/* Counts their registrations, one for each owner, and lists them unless `regions` is NULL. */
static size_t list_regions(PyObject *pinned, struct kvf_desc *regions)
{
    size_t count = 0;
    PyObject *key = NULL;
    PyObject *owners = NULL;
    for (Py_ssize_t position = 0; next_on_gpu(pinned, &position, &key, &owners);) {
        for (Py_ssize_t left = PyList_Size(owners); left > 0; left--, count++) {
            if (regions) {
                regions[count] = (struct kvf_desc){field(key, 1), field(key, 2), field(key, 3)};
            }
        }
    }
    return count;
}

static void leak_owners(PyObject *pinned)
{
    PyObject *key = NULL;
    PyObject *owners = NULL;
    for (Py_ssize_t position = 0; next_on_gpu(pinned, &position, &key, &owners);) {
        Py_INCREF(owners);
    }
}

void pins_recall(struct agent *agent)
{
    size_t count = list_regions(agent->pinned, NULL);
    if (count == 0) {
        return;
    }
    kvf_status status = KVF_ERR_NO_MEMORY;
    struct kvf_desc *regions = PyMem_Calloc(count, sizeof(*regions));
    if (regions) {
        list_regions(agent->pinned, regions);
        PyThreadState *thread = PyEval_SaveThread();
        status = kvf_memory_deregister(agent->handle, KVF_MEM_VRAM, regions, count);
        PyEval_RestoreThread(thread);
        PyMem_Free(regions);
    }
    if (status != KVF_OK) {
        leak_owners(agent->pinned);
        warn_without_raising("an agent closed while a peer or hardware may still use its GPU "
                             "memory, so its GPU buffers will never be freed");
    }
}
