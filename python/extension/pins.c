#include "pins.h"

#include "arguments.h"

/* `pinned` maps (memory type, address, length, device) to a list of pins, one for each
 * registration. A pin is (token, owner), and its owner is None for a bare address. */
enum {
    PIN_TOKEN,
    PIN_OWNER,
};

PyObject *pins_keys(kvf_mem_type type, const struct rows *rows)
{
    typedef unsigned long long word;
    const struct kvf_desc *descs = rows->view.buf;
    Py_ssize_t count = type == KVF_MEM_DRAM || type == KVF_MEM_VRAM ? (Py_ssize_t)rows->count : 0;
    PyObject *keys = PyList_New(count);
    for (Py_ssize_t i = 0; keys && i < count; i++) {
        PyObject *key = Py_BuildValue("iKKK", (int)type, (word)descs[i].address,
                                      (word)descs[i].length, (word)descs[i].device);
        if (!key || PyList_SetItem(keys, i, key) != 0) {
            Py_CLEAR(keys);
        }
    }
    return keys;
}

static bool add_pin(PyObject *pinned, PyObject *key, PyObject *owner, PyObject *token)
{
    /* The pin and its list are made before the lookup, since making them can run the collector's
     * finalizers. */
    PyObject *pin = PyTuple_Pack(2, token, owner);
    PyObject *first = pin ? Py_BuildValue("[O]", pin) : NULL;
    PyObject *pins = PyDict_GetItem(pinned, key);
    bool added =
        first && (pins ? PyList_Append(pins, pin) : PyDict_SetItem(pinned, key, first)) == 0;
    Py_XDECREF(first);
    Py_XDECREF(pin);
    return added;
}

bool pins_add(struct agent *agent, PyObject *keys, PyObject *owners, PyObject *token)
{
    for (Py_ssize_t i = 0; i < PyList_Size(keys); i++) {
        PyObject *owner = owners == Py_None ? Py_None : PyTuple_GetItem(owners, i);
        if (!owner || !add_pin(agent->pinned, PyList_GetItem(keys, i), owner, token)) {
            return false;
        }
    }
    return true;
}

static PyObject *pin_item(PyObject *pins, Py_ssize_t position, Py_ssize_t item)
{
    return PyTuple_GetItem(PyList_GetItem(pins, position), item);
}

/* Returns the position of the pin that should go first, or -1. */
static Py_ssize_t find_pin(PyObject *pins, PyObject *token)
{
    Py_ssize_t found = -1;
    for (Py_ssize_t i = 0; pins && i < PyList_Size(pins); i++) {
        if (pin_item(pins, i, PIN_TOKEN) != token) {
            continue;
        }
        found = i;
        if (pin_item(pins, i, PIN_OWNER) == Py_None) {
            break;
        }
    }
    return found;
}

bool pins_exist(const struct agent *agent, PyObject *keys, PyObject *token)
{
    return PyList_Size(keys) > 0 &&
           find_pin(PyDict_GetItem(agent->pinned, PyList_GetItem(keys, 0)), token) >= 0;
}

void pins_remove(struct agent *agent, PyObject *keys, PyObject *token)
{
    for (Py_ssize_t i = 0; i < PyList_Size(keys); i++) {
        PyObject *key = PyList_GetItem(keys, i);
        PyObject *pins = PyDict_GetItem(agent->pinned, key);
        Py_ssize_t position = find_pin(pins, token);
        if (position < 0) {
            continue;
        }
        /* The pin is dropped last, because the owner's finalizer may register or deregister. */
        PyObject *pin = Py_NewRef(PyList_GetItem(pins, position));
        if ((PyList_Size(pins) == 1 ? PyDict_DelItem(agent->pinned, key)
                                    : PySequence_DelItem(pins, position)) != 0) {
            PyErr_Clear(); /* the owner then lives until the agent closes */
        }
        Py_DECREF(pin);
    }
}

static uint64_t field(PyObject *key, Py_ssize_t index)
{
    return PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(key, index));
}

static bool has_owner(PyObject *pins)
{
    for (Py_ssize_t i = 0; i < PyList_Size(pins); i++) {
        if (pin_item(pins, i, PIN_OWNER) != Py_None) {
            return true;
        }
    }
    return false;
}

/* Steps through the GPU buffers that have an owner, as PyDict_Next() does through all regions. */
static bool next_on_gpu(PyObject *pinned, Py_ssize_t *position, PyObject **key, PyObject **pins)
{
    while (PyDict_Next(pinned, position, key, pins)) {
        if (field(*key, 0) == KVF_MEM_VRAM && has_owner(*pins)) {
            return true;
        }
    }
    return false;
}

/* Counts the pinned GPU buffers' registrations, and lists them unless `regions` is NULL. */
static size_t list_regions(PyObject *pinned, struct kvf_desc *regions)
{
    size_t count = 0;
    PyObject *key = NULL;
    PyObject *pins = NULL;
    for (Py_ssize_t position = 0; next_on_gpu(pinned, &position, &key, &pins);) {
        for (Py_ssize_t left = PyList_Size(pins); left > 0; left--, count++) {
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
    PyObject *pins = NULL;
    for (Py_ssize_t position = 0; next_on_gpu(pinned, &position, &key, &pins);) {
        Py_INCREF(pins);
    }
}

void pins_deregister_gpu(struct agent *agent)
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
