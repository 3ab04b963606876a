/* kvferry._core: the C interface, one to one, under both Python APIs. _core.pyi describes it. */
#include "agent.h"
#include "allocation.h"
#include "backends.h"
#include "list.h"
#include "nixl_handle.h"
#include "nixl_table.h"
#include "rows.h"
#include "xfer.h"

static PyMethodDef functions[] = {
    {"allocate", allocation_new, METH_VARARGS, NULL},
    {"backend_describe", backend_describe, METH_VARARGS, NULL},
    {"backend_option", backend_option, METH_VARARGS, NULL},
    {"pack_rows", rows_pack, METH_VARARGS, NULL},
    {"close_all", agent_close_all, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "kvferry._core",
    .m_size = -1,
    .m_methods = functions,
};

static bool add_constants(PyObject *module)
{
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"READ", KVF_READ},
        {"WRITE", KVF_WRITE},
        {"DRAM", KVF_MEM_DRAM},
        {"VRAM", KVF_MEM_VRAM},
        {"BLOCK", KVF_MEM_BLOCK},
        {"OBJECT", KVF_MEM_OBJECT},
        {"FILE", KVF_MEM_FILE},
        {"ERR_INVALID", KVF_ERR_INVALID},
        {"ERR_NOT_FOUND", KVF_ERR_NOT_FOUND},
        {"ERR_MISMATCH", KVF_ERR_MISMATCH},
        {"ERR_NOT_POSTED", KVF_ERR_NOT_POSTED},
        {"ERR_ACTIVE", KVF_ERR_ACTIVE},
        {"ERR_UNSUPPORTED", KVF_ERR_UNSUPPORTED},
        {"ERR_BACKEND", KVF_ERR_BACKEND},
        {"ERR_DISCONNECTED", KVF_ERR_DISCONNECTED},
        {"ERR_STALLED", KVF_ERR_STALLED},
        {"ERR_CANCELED", KVF_ERR_CANCELED},
        {"ERR_BUSY", KVF_ERR_BUSY},
        {"ERR_LIMIT", KVF_ERR_LIMIT},
        {"ERR_NO_MEMORY", KVF_ERR_NO_MEMORY},
        {"ERR_CLOSED", KVF_ERR_CLOSED},
        {"ERR_NAME_TAKEN", KVF_ERR_NAME_TAKEN},
    };
    for (size_t i = 0; i < sizeof(constants) / sizeof(constants[0]); i++) {
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0) {
            return false;
        }
    }
    return PyModule_AddStringConstant(module, "VERSION", kvf_version()) == 0;
}

/* NOLINTNEXTLINE(misc-use-internal-linkage): the interpreter looks it up by name. */
PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add_constants(module) && agent_type_add(module) && list_type_add(module) &&
                    xfer_type_add(module) && allocation_type_add(module) &&
                    table_type_add(module) && handle_types_add(module))) {
        Py_CLEAR(module);
    }
    return module;
}
