#include "allocation.h"

struct allocation {
    PyObject base;
    void *memory;
    Py_ssize_t length;
};

static PyTypeObject *allocation_type;

PyObject *allocation_new(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(args, "n", &length)) {
        return NULL;
    }
    void *memory = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_memory_allocate((size_t)length, &memory);
    PyEval_RestoreThread(thread);
    if (status != KVF_OK) {
        return PyErr_Format(PyExc_MemoryError, "%s", kvf_last_error());
    }
    struct allocation *allocation = PyObject_New(struct allocation, allocation_type);
    if (!allocation) {
        kvf_memory_free(memory);
        return NULL;
    }
    allocation->memory = memory;
    allocation->length = length;
    return &allocation->base;
}

static void allocation_dealloc(struct allocation *allocation)
{
    kvf_memory_free(allocation->memory);
    object_free(&allocation->base);
}

static int get_buffer(struct allocation *allocation, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, &allocation->base, allocation->memory, allocation->length, 0,
                             flags);
}

bool allocation_type_add(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_dealloc, AS_SLOT(allocation_dealloc)},
        {Py_bf_getbuffer, AS_SLOT(get_buffer)},
        {0},
    };
    PyType_Spec spec = {
        .name = "kvferry._core.Allocation",
        .basicsize = sizeof(struct allocation),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
        .slots = slots,
    };
    allocation_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return allocation_type && PyModule_AddType(module, allocation_type) == 0;
}
