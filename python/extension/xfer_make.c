#include "xfer_make.h"

#include "arguments.h"
#include "indices.h"
#include "rows.h"
#include "xfer.h"

#include <stdio.h>

/* The arguments that xfer_pick() and xfer_create() share. */
struct plan {
    kvf_op op;
    struct kvf_xfer_opts opts;
    Py_buffer message;
};

static bool check_paired(const struct agent *agent, const char *what, size_t local, size_t remote)
{
    if (local != remote) {
        char text[128];
        (void)snprintf(text, sizeof(text), "%zu local %s cannot be paired with %zu remote ones",
                       local, what, remote);
        agent_raise(agent, KVF_ERR_INVALID, text);
    }
    return local == remote;
}

/* `name` is NULL for NIXL's interface, which has no priorities. */
static bool priority_read(const struct agent *agent, PyObject *name, int64_t *priority)
{
    static const struct {
        const char *name;
        kvf_priority value;
    } priorities[] = {
        {"normal", KVF_PRIORITY_NORMAL},
        {"high", KVF_PRIORITY_HIGH},
        {"low", KVF_PRIORITY_LOW},
    };
    if (!name) {
        return true;
    }
    bool is_str = PyUnicode_Check(name);
    for (size_t i = 0; is_str && i < sizeof(priorities) / sizeof(priorities[0]); i++) {
        if (PyUnicode_CompareWithASCIIString(name, priorities[i].name) == 0) {
            *priority = priorities[i].value;
            return true;
        }
    }
    PyObject *text =
        PyUnicode_FromFormat("priority must be 'high', 'normal' or 'low', not %R", name);
    const char *chars = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    if (chars) {
        agent_raise(agent, KVF_ERR_INVALID, chars);
    }
    Py_XDECREF(text);
    return false;
}

static kvf_status attach_message(kvf_xfer *handle, const struct plan *plan)
{
    if (plan->message.len == 0) {
        return KVF_OK;
    }
    return kvf_xfer_set_notification(handle, plan->message.buf, (size_t)plan->message.len);
}

static PyObject *finish(struct agent *agent, kvf_status status, kvf_xfer *handle, size_t pairs)
{
    if (status == KVF_OK) {
        return xfer_wrap(agent, handle, pairs);
    }
    agent_raise_last(agent, status);
    (void)kvf_xfer_destroy(handle); /* never posted, so never busy */
    return NULL;
}

static bool enter_both(struct list *local, struct list *remote)
{
    if (!guard_enter(&local->guard)) {
        agent_raise(local->agent, KVF_ERR_CLOSED, "the local list has been released");
        return false;
    }
    if (!guard_enter(&remote->guard)) {
        guard_leave(&local->guard);
        agent_raise(local->agent, KVF_ERR_CLOSED, "the remote list has been released");
        return false;
    }
    return true;
}

static PyObject *pick(const struct plan *plan, struct list *local, const struct indices *ours,
                      struct list *remote, const struct indices *theirs)
{
    if (!check_paired(local->agent, "indices", ours->count, theirs->count) ||
        !enter_both(local, remote)) {
        return NULL;
    }
    kvf_xfer *handle = NULL;
    PyThreadState *thread = release_gil_unless(ours->count <= FEW_PAIRS);
    kvf_status status = kvf_xfer_pick(plan->op, local->handle, ours->values, remote->handle,
                                      theirs->values, ours->count, &plan->opts, &handle);
    guard_leave(&local->guard);
    guard_leave(&remote->guard);
    if (status == KVF_OK) {
        status = attach_message(handle, plan);
    }
    restore_gil(thread);
    return finish(local->agent, status, handle, ours->count);
}

static PyObject *chosen_backends(const struct list *local, PyObject *const *args)
{
    if (args[PICK_BACKENDS] != Py_None) {
        return args[PICK_BACKENDS];
    }
    const struct list *remote = (const struct list *)args[PICK_REMOTE];
    return local->backends != Py_None ? local->backends : remote->backends;
}

static bool pick_plan_read(const struct list *local, PyObject *const *args, struct plan *plan)
{
    long op = PyLong_AsLong(args[PICK_OP]);
    if (op != KVF_READ && op != KVF_WRITE) {
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError, "%R is neither READ nor WRITE", args[PICK_OP]);
        return false;
    }
    int no_merge = PyObject_IsTrue(args[PICK_NO_MERGE]);
    plan->op = (kvf_op)op;
    plan->opts = (struct kvf_xfer_opts){
        .size = sizeof(plan->opts),
        .flags = no_merge ? KVF_XFER_NO_MERGE : 0,
    };
    return no_merge >= 0 && backends_read(chosen_backends(local, args), &plan->opts.backends) &&
           priority_read(local->agent, args[PICK_PRIORITY], &plan->opts.priority) &&
           message_read(args[PICK_MESSAGE], &plan->message);
}

PyObject *xfer_pick(struct list *local, PyObject *const *args, Py_ssize_t arg_count)
{
    if (!argument_count_check("pick", arg_count, PICK_ARGUMENTS) ||
        !agent_check_usable(local->agent)) {
        return NULL;
    }
    if (Py_TYPE(args[PICK_REMOTE]) != list_type) {
        raise_wrong_type("the remote side", "a prepared list", args[PICK_REMOTE]);
        return NULL;
    }
    struct plan plan;
    if (!pick_plan_read(local, args, &plan)) {
        return NULL;
    }
    PyObject *result = NULL;
    struct indices ours;
    struct indices theirs;
    if (indices_read(args[PICK_LOCAL_INDICES], "local_indices", &ours)) {
        if (indices_read(args[PICK_REMOTE_INDICES], "remote_indices", &theirs)) {
            result = pick(&plan, local, &ours, (struct list *)args[PICK_REMOTE], &theirs);
            indices_release(&theirs);
        }
        indices_release(&ours);
    }
    PyBuffer_Release(&plan.message);
    return result;
}

struct side {
    int type;
    PyObject *rows_object;
    struct rows rows;
};

static PyObject *create(struct agent *agent, const struct plan *plan, const struct side *local,
                        const char *peer, const struct side *remote)
{
    if (!check_paired(agent, "descriptors", local->rows.count, remote->rows.count)) {
        return NULL;
    }
    kvf_xfer *handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_xfer_create(
        agent->handle, plan->op, (kvf_mem_type)local->type, local->rows.view.buf, peer,
        (kvf_mem_type)remote->type, remote->rows.view.buf, local->rows.count, &plan->opts, &handle);
    if (status == KVF_OK) {
        status = attach_message(handle, plan);
    }
    PyEval_RestoreThread(thread);
    return finish(agent, status, handle, local->rows.count);
}

PyObject *xfer_create(struct agent *agent, PyObject *args)
{
    struct plan plan = {.opts = {.size = sizeof(plan.opts)}};
    struct side local = {0};
    struct side remote = {0};
    int op = 0;
    int no_merge = 0;
    PyObject *name = NULL;
    PyObject *message = NULL;
    PyObject *priority = NULL;
    if (!agent_check_usable(agent) ||
        !PyArg_ParseTuple(args, "iiOOiOOzp|O", &op, &local.type, &local.rows_object, &name,
                          &remote.type, &remote.rows_object, &message, &plan.opts.backends,
                          &no_merge, &priority) ||
        !priority_read(agent, priority, &plan.opts.priority)) {
        return NULL;
    }
    plan.op = (kvf_op)op;
    plan.opts.flags = no_merge ? KVF_XFER_NO_MERGE : 0;

    /* Releasing what is still zeroed, or already released, does nothing. */
    PyObject *result = NULL;
    struct text peer = {0};
    if (text_read(name, "a peer's name", &peer) && message_read(message, &plan.message) &&
        rows_read(local.rows_object, sizeof(struct kvf_desc), &local.rows) &&
        rows_read(remote.rows_object, sizeof(struct kvf_desc), &remote.rows)) {
        result = create(agent, &plan, &local, peer.chars, &remote);
    }
    rows_release(&remote.rows);
    rows_release(&local.rows);
    PyBuffer_Release(&plan.message);
    text_release(&peer);
    return result;
}
