#include "nixl_table.h"

#include "arguments.h"
#include "xfer.h"
#include "xfer_make.h"

struct table {
    PyObject base;
    struct agent *agent;
    PyObject *entries; /* number -> List or Xfer */
    PyObject *done;    /* NIXL_SUCCESS */
    PyObject *running; /* NIXL_IN_PROG */
};

static PyTypeObject *table_type;
static PyObject *no_message;

/* Counts across all tables, so that a stale or foreign number never finds an entry. */
static unsigned long long last_number;

static int table_init(struct table *table, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *agent = NULL;
    PyObject *done = NULL;
    PyObject *running = NULL;
    if (!PyArg_ParseTuple(args, "O!OO", agent_type, &agent, &done, &running)) {
        return -1;
    }
    if (table->entries) {
        PyErr_SetString(PyExc_TypeError, "an agent cannot be initialized twice");
        return -1;
    }
    table->entries = PyDict_New();
    if (!table->entries) {
        return -1;
    }
    table->agent = (struct agent *)Py_NewRef(agent);
    table->done = Py_NewRef(done);
    table->running = Py_NewRef(running);
    return 0;
}

static void table_dealloc(struct table *table)
{
    Py_XDECREF(table->entries);
    Py_XDECREF((PyObject *)table->agent);
    Py_XDECREF(table->done);
    Py_XDECREF(table->running);
    /* Not object_free(): the collector tracks instances of subclasses. */
    PyTypeObject *type = Py_TYPE(&table->base);
    freefunc free_instance = __extension__(freefunc) PyType_GetSlot(type, Py_tp_free);
    free_instance(table);
    Py_DECREF((PyObject *)type);
}

static bool check_initialized(const struct table *table)
{
    if (!table->entries) {
        PyErr_SetString(PyExc_TypeError, "the agent has not been initialized");
    }
    return table->entries != NULL;
}

/* A new reference, because another thread may release the entry while the GIL is given up. */
static PyObject *find(struct table *table, PyObject *number, PyTypeObject *type)
{
    if (!check_initialized(table)) {
        return NULL;
    }
    PyObject *entry = PyDict_GetItemWithError(table->entries, number);
    if (entry && Py_TYPE(entry) == type) {
        return Py_NewRef(entry);
    }
    if (entry) {
        PyErr_SetString(PyExc_TypeError, type == xfer_type
                                             ? "the handle is a prepared list's, not a request's"
                                             : "the handle is a request's, not a prepared list's");
    } else if (!PyLong_Check(number)) {
        PyErr_Clear();
        raise_wrong_type("a low-level handle", "int", number);
    } else if (!PyErr_Occurred()) {
        agent_raise(table->agent, KVF_ERR_CLOSED,
                    "the handle has been released, or belongs to another agent");
    }
    return NULL;
}

static PyObject *table_adopt(struct table *table, PyObject *entry)
{
    PyObject *number = check_initialized(table) ? PyLong_FromUnsignedLongLong(++last_number) : NULL;
    if (number && PyDict_SetItem(table->entries, number, entry) < 0) {
        Py_CLEAR(number);
    }
    return number;
}

static PyObject *table_request(struct table *table, PyObject *number)
{
    return find(table, number, xfer_type);
}

/* None for no backends. Choosing some is rare, so the subclass turns their handles into names. */
static PyObject *names_of(struct table *table, PyObject *backends)
{
    int chosen = backends ? PyObject_IsTrue(backends) : 0;
    if (chosen <= 0) {
        return chosen < 0 ? NULL : Py_NewRef(Py_None);
    }
    return PyObject_CallMethod(&table->base, "_joined", "(O)", backends);
}

static PyObject *table_make(struct table *table, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords)
{
    enum {
        OP,
        LOCAL,
        LOCAL_INDICES,
        REMOTE,
        REMOTE_INDICES,
        MESSAGE,
        BACKENDS,
        NO_MERGE,
        COUNT
    };
    static const struct signature signature = {
        .function = "makeXferReq",
        .names = {"operation", "local_side", "local_indices", "remote_side", "remote_indices",
                  "notif_msg", "backend", "skip_desc_merg"},
        .count = COUNT,
        .required = MESSAGE,
    };
    PyObject *given[COUNT] = {[MESSAGE] = no_message, [NO_MERGE] = Py_False};
    if (!arguments_bind(&signature, args, count, keywords, given)) {
        return NULL;
    }
    PyObject *local = find(table, given[LOCAL], list_type);
    PyObject *remote = local ? find(table, given[REMOTE], list_type) : NULL;
    PyObject *backends = remote ? names_of(table, given[BACKENDS]) : NULL;
    PyObject *xfer = NULL;
    if (backends) {
        PyObject *pick[PICK_ARGUMENTS] = {
            [PICK_OP] = given[OP],
            [PICK_LOCAL_INDICES] = given[LOCAL_INDICES],
            [PICK_REMOTE] = remote,
            [PICK_REMOTE_INDICES] = given[REMOTE_INDICES],
            [PICK_MESSAGE] = given[MESSAGE],
            [PICK_BACKENDS] = backends,
            [PICK_NO_MERGE] = given[NO_MERGE],
        };
        xfer = xfer_pick((struct list *)local, pick, PICK_ARGUMENTS);
    }
    PyObject *number = xfer ? table_adopt(table, xfer) : NULL;
    Py_XDECREF(xfer);
    Py_XDECREF(backends);
    Py_XDECREF(remote);
    Py_XDECREF(local);
    return number;
}

/* Converts `is_done` to NIXL's status. Steals the references to it and to `xfer`. */
static PyObject *to_status(const struct table *table, PyObject *xfer, PyObject *is_done)
{
    Py_DECREF(xfer);
    if (!is_done) {
        return NULL;
    }
    PyObject *status = is_done == Py_True ? table->done : table->running;
    Py_DECREF(is_done);
    return Py_NewRef(status);
}

static PyObject *table_post(struct table *table, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords)
{
    static const struct signature signature = {
        .function = "postXferReq",
        .names = {"reqh", "notif_msg"},
        .count = 2,
        .required = 1,
    };
    PyObject *given[] = {NULL, no_message};
    if (!arguments_bind(&signature, args, count, keywords, given)) {
        return NULL;
    }
    PyObject *xfer = find(table, given[0], xfer_type);
    return xfer ? to_status(table, xfer, xfer_post((struct xfer *)xfer, given[1])) : NULL;
}

static PyObject *table_test(struct table *table, PyObject *number)
{
    PyObject *xfer = find(table, number, xfer_type);
    return xfer ? to_status(table, xfer, xfer_test((struct xfer *)xfer, NULL)) : NULL;
}

static PyObject *release(struct table *table, PyObject *number, PyTypeObject *type)
{
    PyObject *entry = find(table, number, type);
    if (!entry) {
        return NULL;
    }
    /* NIXL lets an unpolled request finish, so a program that was written for it may expect the
     * data. */
    bool unpolled = type == xfer_type && xfer_runs_unpolled((struct xfer *)entry);
    PyObject *result = type == xfer_type ? xfer_release((struct xfer *)entry, NULL)
                                         : list_release((struct list *)entry, NULL);
    if (result && PyDict_DelItem(table->entries, number) < 0) {
        PyErr_Clear(); /* another thread was releasing it too */
    }
    Py_DECREF(entry);
    if (result && unpolled) {
        Py_DECREF(result);
        result = PyObject_CallMethod(&table->base, "_warn_unpolled", NULL);
    }
    if (!result) {
        return NULL;
    }
    Py_DECREF(result);
    return Py_NewRef(table->done);
}

static PyObject *table_release_request(struct table *table, PyObject *number)
{
    return release(table, number, xfer_type);
}

static PyObject *table_release_list(struct table *table, PyObject *number)
{
    return release(table, number, list_type);
}

bool table_is_running(PyObject *object, PyObject *number)
{
    if (!PyObject_TypeCheck(object, table_type)) {
        return false;
    }
    struct table *table = (struct table *)object;
    PyObject *entry = table->entries ? PyDict_GetItem(table->entries, number) : NULL;
    if (!entry || Py_TYPE(entry) != xfer_type) {
        return false;
    }
    Py_INCREF(entry);
    bool running = xfer_is_running((struct xfer *)entry);
    Py_DECREF(entry);
    return running;
}

static PyMethodDef methods[] = {
    {"makeXferReq", AS_METHOD(table_make), METH_FASTCALL | METH_KEYWORDS,
     "makeXferReq($self, operation, local_side, local_indices, remote_side, remote_indices, "
     "notif_msg='', backend=(), skip_desc_merg=False)\n--\n\n"},
    {"postXferReq", AS_METHOD(table_post), METH_FASTCALL | METH_KEYWORDS,
     "postXferReq($self, reqh, notif_msg='')\n--\n\n"},
    {"getXferStatus", AS_METHOD(table_test), METH_O, "getXferStatus($self, reqh, /)\n--\n\n"},
    {"releaseXferReq", AS_METHOD(table_release_request), METH_O,
     "releaseXferReq($self, reqh, /)\n--\n\n"},
    {"releasedDlistH", AS_METHOD(table_release_list), METH_O,
     "releasedDlistH($self, handle, /)\n--\n\n"},
    {"_adopt", AS_METHOD(table_adopt), METH_O, NULL},
    {"_request", AS_METHOD(table_request), METH_O, NULL},
    {0},
};

bool table_type_add(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_new, AS_SLOT(PyType_GenericNew)},
        {Py_tp_init, AS_SLOT(table_init)},
        {Py_tp_dealloc, AS_SLOT(table_dealloc)},
        {Py_tp_methods, methods},
        {0},
    };
    PyType_Spec spec = {
        .name = "kvferry._core.HandleTable",
        .basicsize = sizeof(struct table),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_BASETYPE,
        .slots = slots,
    };
    no_message = PyBytes_FromString("");
    table_type = no_message ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
    return table_type && PyModule_AddType(module, table_type) == 0;
}
