/* _core.Agent. Its methods are in one file for each subject. */
#ifndef KVFERRY_PYTHON_AGENT_H
#define KVFERRY_PYTHON_AGENT_H

#include "guard.h"

#include <kvferry/exchange.h>

struct agent {
    PyObject base;
    kvf_agent *handle;
    kvf_exchange *exchange; /* NULL until it is started */
    struct guard exchange_guard;
    PyObject *make_error; /* (status, text) -> exception: each API has its own classes */
    PyObject *pinned;     /* keeps registered buffers alive until the agent has closed */
    bool closed;
    struct agent *previous, *next;
};

extern PyTypeObject *agent_type;

bool agent_type_add(PyObject *module);
PyObject *agent_close_all(PyObject *module, PyObject *unused);

/* Both raise the agent's exception for the status and return NULL. */
PyObject *agent_raise(const struct agent *agent, kvf_status status, const char *text);
PyObject *agent_raise_last(const struct agent *agent, kvf_status status);

/* None for KVF_OK. */
PyObject *agent_result(const struct agent *agent, kvf_status status);

/* A forked child has none of the agent's threads, and may find its locks taken. */
static inline bool agent_is_inherited(const struct agent *agent)
{
    return kvf_agent_is_inherited(agent->handle);
}

static inline bool agent_check_usable(const struct agent *agent)
{
    if (agent_is_inherited(agent)) {
        agent_raise(agent, KVF_ERR_CLOSED,
                    "an agent cannot be used after fork(); create a new one");
        return false;
    }
    return true;
}

#endif
