/* Running calls on a channel's connections, with retries, a stall timeout and a way to stop. */
#include "backends/obj/obj.h"
#include "base/backoff.h"
#include "sys/curl_options.h"
#include "sys/pipe_signal.h"

#include <inttypes.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define POLL_MS 10
#define FIRST_BACKOFF_NS (100 * MILLISECOND)
#define MAX_BACKOFF_NS (5 * SECOND)
/* How long a stopped call may still be awaited. With the abort that follows, that stays within the
 * time for which cancelling waits. */
#define GRACE_NS (700 * MILLISECOND)
/* Amazon may take "several minutes" to complete an upload. By default this allows ten. */
#define STALLS_FOR_LONG_CALL 20
/* A silent attempt makes way for another after this time, and the next after twice that. The third
 * gets the rest of the stall timeout, in case the server is only slow. */
#define FIRST_SILENCE_NS (3 * SECOND)
#define QUIET_NS (20 * MILLISECOND) /* after which the kernel is asked */
#define MAX_SILENCES 2
#define LATE_PUT_NS (30 * SECOND) /* stands in where there is no stall timeout */
/* A server gets this much longer to store what it has been sent: 4 MB/s. */
#define STORING_NS_PER_BYTE 250
#define BUFFER_BYTES (256L << 10)

void channel_close(void *backend, void *state)
{
    (void)backend;
    struct channel *channel = state;
    bool was_blocked = pipe_signal_hold();
    for (size_t i = 0; i < MAX_CALLS_AT_ONCE; i++)
        curl_easy_cleanup(channel->handles[i]);
    curl_multi_cleanup(channel->multi);
    pipe_signal_discard(was_blocked);
}

static curl_socket_t open_socket(void *argument, curlsocktype purpose,
                                 struct curl_sockaddr *address)
{
    struct channel *channel = argument;
    curl_socket_t fd = open_private_socket(NULL, purpose, address);
    if (fd >= 0 && channel->socket_count < COUNT_OF(channel->sockets))
        channel->sockets[channel->socket_count++] = fd;
    return fd;
}

static int close_socket(void *argument, curl_socket_t fd)
{
    struct channel *channel = argument;
    for (size_t i = 0; i < channel->socket_count; i++) {
        if (channel->sockets[i] == fd)
            channel->sockets[i] = channel->sockets[--channel->socket_count];
    }
    return close(fd);
}

static bool set_up(const struct session *session, CURL *handle, struct call *call, const char *url)
{
    const struct account *account = &session->store->account;
    bool has_body = call_is(call, "PUT") || call_is(call, "POST");
    curl_easy_reset(handle);
    return !(set_usual_curl_options(handle) || curl_easy_setopt(handle, CURLOPT_URL, url) ||
             curl_easy_setopt(handle, CURLOPT_OPENSOCKETFUNCTION, open_socket) ||
             curl_easy_setopt(handle, CURLOPT_OPENSOCKETDATA, session->channel) ||
             curl_easy_setopt(handle, CURLOPT_CLOSESOCKETFUNCTION, close_socket) ||
             curl_easy_setopt(handle, CURLOPT_CLOSESOCKETDATA, session->channel) ||
             /* Whatever swallowed one connection may have swallowed the idle ones too. */
             curl_easy_setopt(handle, CURLOPT_FRESH_CONNECT, (long)(call->silences > 0)) ||
             curl_easy_setopt(handle, CURLOPT_PATH_AS_IS, 1L) ||
             curl_easy_setopt(handle, CURLOPT_TCP_KEEPALIVE, 1L) ||
             curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, BUFFER_BYTES) ||
             curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, BUFFER_BYTES) ||
             (account->ca_bundle && curl_easy_setopt(handle, CURLOPT_CAINFO, account->ca_bundle)) ||
             curl_easy_setopt(handle, CURLOPT_UPLOAD, (long)has_body) ||
             curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, (curl_off_t)call->length) ||
             (call_is(call, "HEAD") && curl_easy_setopt(handle, CURLOPT_NOBODY, 1L)) ||
             curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, call->method) ||
             curl_easy_setopt(handle, CURLOPT_HTTPHEADER, call->headers) ||
             curl_easy_setopt(handle, CURLOPT_READFUNCTION, call_give_body) ||
             curl_easy_setopt(handle, CURLOPT_READDATA, call) ||
             curl_easy_setopt(handle, CURLOPT_SEEKFUNCTION, call_rewind) ||
             curl_easy_setopt(handle, CURLOPT_SEEKDATA, call) ||
             curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, call_take_header) ||
             curl_easy_setopt(handle, CURLOPT_HEADERDATA, call) ||
             curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, call_take_body) ||
             curl_easy_setopt(handle, CURLOPT_WRITEDATA, call) ||
             curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, call->curl_error) ||
             curl_easy_setopt(handle, CURLOPT_PRIVATE, call));
}

static uint64_t unacknowledged_bytes(int fd)
{
    int queued = 0;
    return ioctl(fd, SIOCOUTQ, &queued) == 0 ? (uint64_t)queued : 0;
}

/* After a plain close the kernel goes on sending for minutes, and the PUT could land much later. */
static void drop_unsent_on_close(const struct channel *channel)
{
    const struct linger at_once = {.l_onoff = 1};
    for (size_t i = 0; i < channel->socket_count; i++) {
        if (unacknowledged_bytes(channel->sockets[i]))
            setsockopt(channel->sockets[i], SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    }
}

static void end_attempt(struct channel *channel, struct call *call)
{
    if (call->handle) {
        if (call->status)
            drop_unsent_on_close(channel);
        curl_multi_remove_handle(channel->multi, call->handle);
        curl_easy_reset(call->handle); /* it points into the call */
    }
    call->handle = NULL;
    curl_slist_free_all(call->headers);
    call->headers = NULL;
    credentials_drop(call->credentials);
    call->credentials = NULL;
}

static void fail_call(struct channel *channel, struct call *call, kvf_status status)
{
    end_attempt(channel, call);
    call->status = status;
    snprintf(call->error, sizeof call->error, "%s", kvf_last_error());
}

static void start_attempt(struct session *session, struct call *call, CURL **slot)
{
    struct channel *channel = session->channel;
    kvf_status status =
        credentials_take(&session->store->account, call->was_refused, &call->credentials);
    if (status == KVF_IN_PROGRESS) {
        call->waiting_since_ns = call->waiting_since_ns ? call->waiting_since_ns : clock_ns();
        return;
    }
    call->waiting_since_ns = 0;
    call->response = (struct response){.http_status = 0};
    if (status) {
        call->is_transient = true;
        fail_call(channel, call, status);
        return;
    }
    session->attempts++;
    call->attempts++;
    call->unacknowledged = 0;
    call->cursor = (struct iov_cursor){.vector = call->vectors};
    call->curl_error[0] = '\0';
    if (!*slot)
        *slot = curl_easy_init();
    char *url = call_sign(session->store, call);
    if (url && *slot && set_up(session, *slot, call, url) &&
        curl_multi_add_handle(channel->multi, *slot) == CURLM_OK)
        call->handle = *slot;
    else
        fail_call(channel, call,
                  url && *slot ? KVF_FAIL(KVF_ERR_BACKEND, "libcurl cannot start a request")
                               : FAIL_NO_MEMORY("a request to the store"));
    call->progress_ns = call->heard_ns = clock_ns();
    free(url);
}

/* The jitter keeps clients from retrying in step. */
static uint64_t retry_delay_ns(const struct call *call)
{
    uint64_t full_ns = backoff_ns(FIRST_BACKOFF_NS, MAX_BACKOFF_NS, call->attempts - 1);
    uint64_t asked = min_u64(call->response.retry_after_s, MAX_BACKOFF_NS / SECOND) * SECOND;
    return max_u64(asked, full_ns - mix_u64(clock_ns() ^ (uintptr_t)call) % (full_ns / 2));
}

static void reap_attempts(struct store *store, struct channel *channel)
{
    struct account *account = &store->account;
    int left;
    for (const CURLMsg *message; (message = curl_multi_info_read(channel->multi, &left));) {
        char *owner = NULL;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
        struct call *call = (void *)owner;
        call_classify(account, call, message->data.result);
        if (checksum_give_way(store, call)) {
            call->attempts--;
            call->status = KVF_IN_PROGRESS;
            end_attempt(channel, call);
            continue;
        }
        /* The response to a HEAD names no cause, and a refused upload may only break off. */
        long http = call->response.http_status;
        bool is_refusal = !call->is_transient && (http == 400 || http == 401 || http == 403);
        bool is_renewed = call->status && call->status != KVF_ERR_NOT_FOUND &&
                          credentials_doubt(account, call->credentials, is_refusal);
        call->was_refused = is_refusal && is_renewed;
        call->silent_ns = 0;
        end_attempt(channel, call);
        size_t used = strlen(call->error);
        if ((call->is_transient || is_renewed) && call->attempts < account->attempts + is_renewed) {
            kvf_log(KVF_LOG_DEBUG, "OBJ tries a %s again: %s", call->method, call->error);
            call->status = KVF_IN_PROGRESS;
            call->not_before_ns = call->is_transient ? clock_ns() + retry_delay_ns(call) : 0;
        } else if (call->status && call->attempts > 1) {
            snprintf(call->error + used, sizeof call->error - used, ", after %u attempts",
                     call->attempts);
        }
    }
}

/* Returns the stall timeout that the attempt has exceeded, or 0. Headers, blanks and an error's
 * text are signs of life but no progress, since a server could send them for ever. */
static uint64_t exceeded_timeout_ns(const struct call *call, uint64_t stall_ns, uint64_t now)
{
    uint64_t stalls = call->may_take_long ? STALLS_FOR_LONG_CALL : 1;
    if (now - call->heard_ns + call->silent_ns > stall_ns)
        return stall_ns;
    return (now - call->progress_ns) / stalls > stall_ns ? stalls * stall_ns : 0;
}

/* On a slow link a body is long on its way after libcurl has handed it to the kernel. A call with
 * a body has its channel to itself. */
static void watch_sending(const struct channel *channel, struct call *call, uint64_t now)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < channel->socket_count; i++)
        bytes += unacknowledged_bytes(channel->sockets[i]);
    if (bytes < call->unacknowledged)
        call->progress_ns = call->heard_ns = now;
    call->unacknowledged = bytes;
}

static bool has_fallen_silent(const struct account *account, const struct call *call, uint64_t now)
{
    /* Another attempt would only disturb a server that has the request and may take its time. */
    bool has_arrived = call->cursor.position == call->length && !call->unacknowledged;
    if (call->silences == MAX_SILENCES || call->attempts >= account->attempts ||
        (call->may_take_long && has_arrived))
        return false;
    uint64_t storing_ns = call_is(call, "PUT") ? call->length * STORING_NS_PER_BYTE : 0;
    return now - call->heard_ns > (FIRST_SILENCE_NS << call->silences) + storing_ns;
}

static void leave_silent_attempt(struct session *session, struct call *call, uint64_t stall_ns,
                                 uint64_t now)
{
    bool may_land = call_is(call, "PUT") && !call->query && call->cursor.position == call->length;
    if (may_land && !late_puts_add(session->store, call->key,
                                   call->heard_ns + (stall_ns ? stall_ns : LATE_PUT_NS)))
        return;
    snprintf(call->error, sizeof call->error, "%.100s was silent for %" PRIu64 " ms",
             session->store->account.origin, (now - call->heard_ns) / MILLISECOND);
    kvf_log(KVF_LOG_INFO, "OBJ tries a %s again: %s", call->method, call->error);
    call->silences++;
    call->reached = max_u64(call->reached, call->cursor.position);
    call->silent_ns += now - call->heard_ns;
    end_attempt(session->channel, call);
}

/* Starts, stops or leaves one call. `stopped_ns` is zero until the batch has been stopped. */
static void progress_call(struct session *session, uint64_t stopped_ns, struct call *call,
                          CURL **slot)
{
    struct channel *channel = session->channel;
    uint64_t stall_ns = session->batch ? session->batch->stall_ns : 0;
    uint64_t now = clock_ns();
    bool is_awaited = call->handle && call->is_worth_awaiting &&
                      call->cursor.position == call->length && now < stopped_ns + GRACE_NS;
    if (call->handle && call->length && !call_is(call, "GET") && now - call->heard_ns > QUIET_NS)
        watch_sending(channel, call, now);
    if (call->cursor.position > call->reached)
        call->silent_ns = 0;
    uint64_t stalled_ns = call->handle ? exceeded_timeout_ns(call, stall_ns, now) : 0;
    if (stopped_ns && !is_awaited)
        fail_call(channel, call, KVF_FAIL(KVF_ERR_CANCELED, "it was stopped"));
    else if (now >= session->deadline_ns)
        fail_call(channel, call,
                  KVF_FAIL(KVF_ERR_STALLED, "%s", *call->error ? call->error : "no answer came"));
    else if (stalled_ns)
        fail_call(channel, call,
                  KVF_FAIL(KVF_ERR_STALLED,
                           "%.100s has stalled for %" PRIu64 " ms (KVFERRY_STALL_TIMEOUT_MS)",
                           session->store->account.origin, stalled_ns / MILLISECOND));
    else if (call->waiting_since_ns && stall_ns && now - call->waiting_since_ns > stall_ns)
        fail_call(channel, call,
                  KVF_FAIL(KVF_ERR_STALLED,
                           "no credentials came for %" PRIu64
                           " ms (KVFERRY_STALL_TIMEOUT_MS) from %s",
                           stall_ns / MILLISECOND, session->store->account.renewal.source));
    else if (call->handle && has_fallen_silent(&session->store->account, call, now))
        leave_silent_attempt(session, call, stall_ns, now);
    else if (!call->handle && now >= call->not_before_ns)
        start_attempt(session, call, slot);
}

void calls_run(struct session *session, struct call *calls, size_t count)
{
    struct channel *channel = session->channel;
    if (!channel->multi)
        channel->multi = curl_multi_init();
    kvf_status status = channel->multi ? KVF_OK : FAIL_NO_MEMORY("a connection");
    if (!status) /* by default, libcurl keeps fewer connections once calls end */
        curl_multi_setopt(channel->multi, CURLMOPT_MAXCONNECTS, (long)MAX_CALLS_AT_ONCE);
    for (size_t i = 0; i < count; i++)
        calls[i].status = KVF_IN_PROGRESS;
    bool was_blocked = pipe_signal_hold();
    for (uint64_t stopped_ns = 0; !status;) {
        if (!stopped_ns && session->batch && kvf_batch_is_stopped(session->batch))
            stopped_ns = clock_ns();
        for (size_t i = 0; i < count; i++) {
            if (calls[i].status == KVF_IN_PROGRESS)
                progress_call(session, stopped_ns, &calls[i], &channel->handles[i]);
        }
        int unfinished = 0;
        CURLMcode result = curl_multi_perform(channel->multi, &unfinished);
        reap_attempts(session->store, channel);
        bool any_runs = false;
        for (size_t i = 0; i < count; i++)
            any_runs |= calls[i].status == KVF_IN_PROGRESS;
        if (!any_runs)
            break;
        if (!result)
            result = curl_multi_poll(channel->multi, NULL, 0, POLL_MS, NULL);
        if (result)
            status = KVF_FAIL(KVF_ERR_BACKEND, "libcurl: %s", curl_multi_strerror(result));
    }
    for (size_t i = 0; i < count; i++) {
        if (calls[i].status == KVF_IN_PROGRESS)
            fail_call(channel, &calls[i], status);
    }
    pipe_signal_discard(was_blocked);
}

kvf_status call_run(struct session *session, struct call *call)
{
    calls_run(session, call, 1);
    return call->status ? KVF_FAIL(call->status, "%s", call->error) : KVF_OK;
}
