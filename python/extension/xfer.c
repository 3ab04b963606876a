#include "xfer.h"

#include "arguments.h"
#include "deadline.h"
#include "guard.h"
#include "rows.h"

struct xfer {
    PyObject base;
    struct agent *agent;
    kvf_xfer *handle;
    size_t pairs;
    struct guard guard;
    bool seems_idle; /* by the latest call, which another thread may have overtaken */
    bool unpolled;   /* nobody has asked how the latest post stands */
};

PyTypeObject *xfer_type;

PyObject *xfer_wrap(struct agent *agent, kvf_xfer *handle, size_t pairs)
{
    struct xfer *xfer = PyObject_New(struct xfer, xfer_type);
    if (!xfer) {
        (void)kvf_xfer_destroy(handle); /* never posted, so never busy */
        return NULL;
    }
    Py_INCREF(&agent->base);
    xfer->agent = agent;
    xfer->handle = handle;
    xfer->pairs = pairs;
    xfer->seems_idle = true;
    xfer->unpolled = false;
    guard_init(&xfer->guard);
    return &xfer->base;
}

/* Gives up the GIL and protects the handle until end_call(). NULL with an exception set. */
static PyThreadState *begin_call(struct xfer *xfer)
{
    if (!agent_check_usable(xfer->agent)) {
        return NULL;
    }
    if (!guard_enter(&xfer->guard)) {
        agent_raise(xfer->agent, KVF_ERR_CLOSED, "the request has been released");
        return NULL;
    }
    xfer->seems_idle = false;
    return PyEval_SaveThread();
}

static void end_call(struct xfer *xfer, PyThreadState *thread)
{
    guard_leave(&xfer->guard);
    PyEval_RestoreThread(thread);
}

static PyObject *is_done(struct xfer *xfer, kvf_status status)
{
    xfer->seems_idle = status == KVF_OK;
    if (status < KVF_OK) {
        return agent_raise_last(xfer->agent, status);
    }
    return Py_NewRef(status == KVF_OK ? Py_True : Py_False);
}

PyObject *xfer_post(struct xfer *xfer, PyObject *message_object)
{
    Py_buffer message;
    if (!message_read(message_object, &message)) {
        return NULL;
    }
    PyObject *result = NULL;
    PyThreadState *thread = begin_call(xfer);
    if (thread) {
        kvf_status status = KVF_OK;
        if (message.len != 0) {
            status = kvf_xfer_set_notification(xfer->handle, message.buf, (size_t)message.len);
        }
        if (status == KVF_OK) {
            status = kvf_xfer_post(xfer->handle);
        }
        end_call(xfer, thread);
        xfer->unpolled |= status == KVF_IN_PROGRESS;
        result = is_done(xfer, status);
    }
    PyBuffer_Release(&message);
    return result;
}

static PyObject *xfer_post_after(struct xfer *xfer, PyObject *const *args, Py_ssize_t arg_count)
{
    if (!argument_count_check("post_after", arg_count, 2)) {
        return NULL;
    }
    bool is_event = args[0] == Py_True;
    void *after = PyLong_AsVoidPtr(args[1]);
    PyThreadState *thread = PyErr_Occurred() ? NULL : begin_call(xfer);
    if (!thread) {
        return NULL;
    }
    kvf_status status = is_event ? kvf_xfer_post_after_event(xfer->handle, after)
                                 : kvf_xfer_post_after_stream(xfer->handle, after);
    end_call(xfer, thread);
    return is_done(xfer, status);
}

static PyObject *xfer_post_after_streams(struct xfer *xfer, PyObject *streams)
{
    struct rows rows;
    if (!rows_read(streams, sizeof(struct kvf_stream), &rows)) {
        return NULL;
    }
    PyObject *result = NULL;
    PyThreadState *thread = begin_call(xfer);
    if (thread) {
        kvf_status status = kvf_xfer_post_after_streams(xfer->handle, rows.view.buf, rows.count);
        end_call(xfer, thread);
        result = is_done(xfer, status);
    }
    rows_release(&rows);
    return result;
}

static PyObject *xfer_set_deadline(struct xfer *xfer, PyObject *timeout)
{
    long long timeout_ms = PyLong_AsLongLong(timeout);
    PyThreadState *thread = PyErr_Occurred() ? NULL : begin_call(xfer);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_xfer_set_deadline(xfer->handle, timeout_ms);
    end_call(xfer, thread);
    return agent_result(xfer->agent, status);
}

PyObject *xfer_test(struct xfer *xfer, PyObject *Py_UNUSED(unused))
{
    PyThreadState *thread = begin_call(xfer);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_xfer_test(xfer->handle);
    end_call(xfer, thread);
    xfer->unpolled = false;
    return is_done(xfer, status);
}

static PyObject *xfer_wait(struct xfer *xfer, PyObject *timeout)
{
    struct deadline deadline;
    if (!deadline_read(timeout, &deadline)) {
        return NULL;
    }
    /* Signal handlers run outside the guard, so that one of them may release this request. */
    do {
        int64_t slice_ms = deadline_slice_ms(&deadline);
        PyThreadState *thread = begin_call(xfer);
        if (!thread) {
            return NULL;
        }
        kvf_status status = kvf_xfer_wait(xfer->handle, slice_ms);
        end_call(xfer, thread);
        if (status != KVF_IN_PROGRESS || slice_ms == 0) {
            return is_done(xfer, status);
        }
    } while (PyErr_CheckSignals() == 0);
    return NULL;
}

static PyObject *xfer_watch(struct xfer *xfer, PyObject *tag_object)
{
    uint64_t tag = PyLong_AsUnsignedLongLong(tag_object);
    PyThreadState *thread = PyErr_Occurred() ? NULL : begin_call(xfer);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_xfer_watch(xfer->handle, tag);
    end_call(xfer, thread);
    return agent_result(xfer->agent, status);
}

static PyObject *xfer_cancel(struct xfer *xfer, PyObject *Py_UNUSED(unused))
{
    if (atomic_load(&xfer->guard.state) == GUARD_DESTROYED) {
        Py_RETURN_NONE;
    }
    PyThreadState *thread = begin_call(xfer);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_xfer_cancel(xfer->handle);
    end_call(xfer, thread);
    return agent_result(xfer->agent, status);
}

static PyObject *describe(struct xfer *xfer, struct kvf_xfer_info *info)
{
    PyThreadState *thread = begin_call(xfer);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_xfer_describe(xfer->handle, info);
    end_call(xfer, thread);
    if (status != KVF_OK) {
        return agent_raise_last(xfer->agent, status);
    }
    typedef unsigned long long word;
    return Py_BuildValue(
        "{sssssNsKsKsKsKsKsKsN}", "backend", info->backend, "route", kvf_route_name(info->route),
        "route_reason", text_to_str(info->route_reason), "nbytes", (word)info->bytes, "descriptors",
        (word)info->descriptors, "operations", (word)info->operations, "start_ns",
        (word)info->start_ns, "post_ns", (word)info->post_ns, "transfer_ns",
        (word)info->transfer_ns, "fenced", PyBool_FromLong(info->fenced != 0));
}

static PyObject *xfer_describe(struct xfer *xfer, PyObject *Py_UNUSED(unused))
{
    return describe(xfer,
                    &(struct kvf_xfer_info){.size = offsetof(struct kvf_xfer_info, bytes_done)});
}

static PyObject *xfer_report(struct xfer *xfer, PyObject *Py_UNUSED(unused))
{
    struct kvf_xfer_info info = {.size = sizeof(info)};
    PyObject *result = describe(xfer, &info);
    if (!result) {
        return NULL;
    }
    typedef unsigned long long word;
    return Py_BuildValue(
        "N{sKsKsKsKsKsKsKsKsKsKsKsssN}", result, "bytes_done", (word)info.bytes_done, "elapsed_ns",
        (word)info.elapsed_ns, "queued_ns", (word)info.queued_ns, "connecting_ns",
        (word)info.connecting_ns, "wire_ns", (word)info.wire_ns, "peer_ns", (word)info.peer_ns,
        "gpu_ns", (word)info.gpu_ns, "rtt_ns", (word)info.rtt_ns, "window_bytes",
        (word)info.window_bytes, "sent_packets", (word)info.sent_packets, "retransmitted_packets",
        (word)info.retransmitted_packets, "bottleneck_kind", info.bottleneck_kind, "bottleneck",
        text_to_str(info.bottleneck));
}

static PyObject *xfer_estimate(struct xfer *xfer, PyObject *Py_UNUSED(unused))
{
    uint64_t duration_ns = 0;
    uint64_t margin_ns = 0;
    PyThreadState *thread = begin_call(xfer);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_xfer_estimate(xfer->handle, &duration_ns, &margin_ns);
    end_call(xfer, thread);
    if (status != KVF_OK) {
        return agent_raise_last(xfer->agent, status);
    }
    return Py_BuildValue("KK", (unsigned long long)duration_ns, (unsigned long long)margin_ns);
}

static PyObject *failures_to_dict(const kvf_status *outcomes, size_t count)
{
    PyObject *failures = PyDict_New();
    for (size_t i = 0; failures && i < count; i++) {
        if (outcomes[i] == KVF_OK) {
            continue;
        }
        PyObject *position = PyLong_FromSize_t(i);
        PyObject *status = PyLong_FromLong(outcomes[i]);
        if (!position || !status || PyDict_SetItem(failures, position, status) != 0) {
            Py_CLEAR(failures);
        }
        Py_XDECREF(position);
        Py_XDECREF(status);
    }
    return failures;
}

static PyObject *xfer_failures(struct xfer *xfer, PyObject *Py_UNUSED(unused))
{
    kvf_status *outcomes = PyMem_Calloc(xfer->pairs, sizeof(*outcomes));
    if (!outcomes) {
        return PyErr_NoMemory();
    }
    PyObject *result = NULL;
    PyThreadState *thread = begin_call(xfer);
    if (thread) {
        kvf_status status = kvf_xfer_outcomes(xfer->handle, outcomes, xfer->pairs);
        end_call(xfer, thread);
        result = status == KVF_OK ? failures_to_dict(outcomes, xfer->pairs)
                                  : agent_raise_last(xfer->agent, status);
    }
    PyMem_Free(outcomes);
    return result;
}

static kvf_status destroy(struct xfer *xfer)
{
    if (agent_is_inherited(xfer->agent) || !guard_lock(&xfer->guard)) {
        return KVF_OK;
    }
    PyThreadState *thread = release_gil_unless(xfer->seems_idle && xfer->pairs <= FEW_PAIRS &&
                                               !guard_in_use(&xfer->guard));
    /* Cancelling wakes a waiter. It is repeated because another user may be about to post. */
    while (guard_in_use(&xfer->guard)) {
        (void)kvf_xfer_cancel(xfer->handle);
        guard_backoff();
    }
    kvf_status status = kvf_xfer_destroy(xfer->handle);
    guard_unlock(&xfer->guard, status == KVF_OK);
    restore_gil(thread);
    return status;
}

PyObject *xfer_release(struct xfer *xfer, PyObject *Py_UNUSED(unused))
{
    return agent_result(xfer->agent, destroy(xfer));
}

void xfer_warn_dropped(void)
{
    warn_without_raising("a running request was dropped, which cancelled it");
}

bool xfer_is_running(struct xfer *xfer)
{
    if (agent_is_inherited(xfer->agent) || !guard_enter(&xfer->guard)) {
        return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_xfer_test(xfer->handle);
    end_call(xfer, thread);
    xfer->unpolled = false;
    return status == KVF_IN_PROGRESS;
}

bool xfer_runs_unpolled(struct xfer *xfer)
{
    return xfer->unpolled && xfer_is_running(xfer);
}

static void abandon(struct xfer *xfer)
{
    bool running = xfer_is_running(xfer);
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_xfer_destroy(xfer->handle);
    PyEval_RestoreThread(thread);
    if (status != KVF_OK) {
        warn_without_raising("a request was dropped while hardware still used its memory");
    } else if (running) {
        xfer_warn_dropped();
    }
}

static void xfer_dealloc(struct xfer *xfer)
{
    if (atomic_load(&xfer->guard.state) == GUARD_OPEN && !agent_is_inherited(xfer->agent)) {
        abandon(xfer);
    }
    Py_DECREF(&xfer->agent->base);
    object_free(&xfer->base);
}

static PyMethodDef methods[] = {
    {"post", AS_METHOD(xfer_post), METH_O, NULL},
    {"post_after", AS_METHOD(xfer_post_after), METH_FASTCALL, NULL},
    {"post_after_streams", AS_METHOD(xfer_post_after_streams), METH_O, NULL},
    {"set_deadline", AS_METHOD(xfer_set_deadline), METH_O, NULL},
    {"test", AS_METHOD(xfer_test), METH_NOARGS, NULL},
    {"wait", AS_METHOD(xfer_wait), METH_O, NULL},
    {"watch", AS_METHOD(xfer_watch), METH_O, NULL},
    {"cancel", AS_METHOD(xfer_cancel), METH_NOARGS, NULL},
    {"describe", AS_METHOD(xfer_describe), METH_NOARGS, NULL},
    {"report", AS_METHOD(xfer_report), METH_NOARGS, NULL},
    {"estimate", AS_METHOD(xfer_estimate), METH_NOARGS, NULL},
    {"failures", AS_METHOD(xfer_failures), METH_NOARGS, NULL},
    {"release", AS_METHOD(xfer_release), METH_NOARGS, NULL},
    {0},
};

bool xfer_type_add(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_dealloc, AS_SLOT(xfer_dealloc)},
        {Py_tp_methods, methods},
        {0},
    };
    PyType_Spec spec = {
        .name = "kvferry._core.Xfer",
        .basicsize = sizeof(struct xfer),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
        .slots = slots,
    };
    xfer_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return xfer_type && PyModule_AddType(module, xfer_type) == 0;
}
