#include "worker/request.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

kvf_status request_alloc_child(struct request *request)
{
    if (request->plan.shortest >= request->plan.longest)
        return KVF_OK;
    request->child = calloc(1, sizeof *request->child);
    return request->child ? KVF_OK : FAIL_NO_MEMORY("a request");
}

void request_begin(struct request *request)
{
    assert(!request->is_running);
    request->is_running = true;
    request->status = KVF_OK;
    request->route = KVF_ROUTE_NONE;
    request->operations = request->direct_bytes = 0;
    request->reason[0] = '\0';
    request->proto = NULL;
    request->proto_index = 0;
    request->cursor = (struct cursor){0};
    request->min_block = 0;
    request->max_block = UINT64_MAX;
    request->was_answered = request->had_to_wait = false;
    request->was_declined = request->rkey_may_be_stale = request->shares_slots = false;
    request->notif_is_sent = request->needs_flush = request->flush_failed = false;
    memset(&request->rerouted, 0, sizeof request->rerouted);
    list_init(&request->submission.node);
    list_init(&request->node);
    list_init(&request->entry.node);
    list_init(&request->notif.node);
}

void request_inherit(struct request *child, struct request *parent)
{
    child->parent = parent;
    child->op = parent->op;
    child->priority = parent->priority;
    child->plan = parent->plan;
    child->traits = parent->traits;
    memcpy((void *)child->regions, (void *)parent->regions, sizeof child->regions);
    memcpy(child->filter, parent->filter, sizeof child->filter);
    child->notif = (struct tx_notif){0};
    child->endpoint = parent->endpoint;
    child->start_ns = parent->start_ns;
    child->timeout_ns = parent->timeout_ns;
}

void request_merge(const struct request *child)
{
    struct request *parent = child->parent;
    if (child->status)
        request_set_error(parent, child->status, "%s", child->error);
    if (parent->route == KVF_ROUTE_NONE || child->direct_bytes)
        parent->route = child->route;
    parent->operations += child->operations;
    parent->direct_bytes += child->direct_bytes;
    parent->had_to_wait |= child->had_to_wait;
}

void request_set_error(struct request *request, kvf_status status, const char *format, ...)
{
    assert(status < KVF_OK);
    if (request->status)
        return;
    request->status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(request->error, sizeof request->error, format, arguments);
    va_end(arguments);
}

void request_append_reason(struct request *request, const char *text)
{
    size_t used = strlen(request->reason);
    if (!strstr(request->reason, text))
        snprintf(request->reason + used, sizeof request->reason - used, "%s", text);
}

void request_add_reason(struct request *request, const char *what, const char *why)
{
    char text[ROUTE_REASON_BYTES];
    snprintf(text, sizeof text, "; %s: %s", what, why);
    request_append_reason(request, text);
}

void request_complete(struct request *request)
{
    assert(request->is_running && !request->frames_out && !request->batches_out);
    assert(!list_is_linked(&request->entry.node) && !list_is_linked(&request->notif.node));
    request->is_running = false;
    request->conn = NULL;
    list_remove(&request->node);
    timer_cancel(&request->deadline);
    request->on_complete(request);
}

void request_refuse(struct request *request, kvf_status status, const char *why)
{
    list_remove(&request->submission.node);
    dependency_clear(&request->dependency);
    request_set_error(request, status, "%s", why);
    request_complete(request);
}
