/* Running calls on a channel's connections, with retries, a stall timeout and a way to stop. */
#include "backends/obj/obj.h"
#include "sys/clock.h"
#include "sys/curl_options.h"
#include "sys/pipe_signal.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>

#define POLL_MS 10
#define FIRST_BACKOFF_NS (100 * MILLISECOND)
#define LONGEST_BACKOFF_NS (5 * SECOND)
/* With the abort that follows, it stays within the time for which cancelling waits. */
#define GRACE_NS (700 * MILLISECOND)
/* Amazon may take "several minutes" to complete an upload. By default this allows ten. */
#define STALLS_FOR_LONG_CALL 20
#define BUFFER_BYTES (256L << 10)

kvf_status channel_new(struct store *store, struct channel **channel_out)
{
    struct channel *channel = calloc(1, sizeof *channel);
    CURLM *multi = channel ? curl_multi_init() : NULL;
    if (!multi) {
        free(channel);
        return FAIL_NO_MEMORY("a connection");
    }
    /* By default it keeps fewer once calls end. */
    curl_multi_setopt(multi, CURLMOPT_MAXCONNECTS, (long)MOST_CALLS_AT_ONCE);
    channel->store = store;
    channel->multi = multi;
    list_init(&channel->node);
    *channel_out = channel;
    return KVF_OK;
}

void channel_free(struct channel *channel)
{
    bool was_blocked = pipe_signal_hold();
    for (size_t i = 0; i < MOST_CALLS_AT_ONCE; i++)
        curl_easy_cleanup(channel->handles[i]);
    curl_multi_cleanup(channel->multi);
    pipe_signal_discard(was_blocked);
    free(channel);
}

static bool set_up(const struct account *account, CURL *handle, struct call *call, const char *url)
{
    bool has_body = call_is(call, "PUT") || call_is(call, "POST");
    curl_easy_reset(handle);
    return !(set_usual_curl_options(handle) || curl_easy_setopt(handle, CURLOPT_URL, url) ||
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

static void end_try(struct channel *channel, struct call *call)
{
    if (call->handle) {
        curl_multi_remove_handle(channel->multi, call->handle);
        curl_easy_reset(call->handle); /* it points into the call */
    }
    call->handle = NULL;
    curl_slist_free_all(call->headers);
    call->headers = NULL;
    credentials_drop(call->credentials);
    call->credentials = NULL;
}

static void give_up(struct channel *channel, struct call *call, kvf_status status)
{
    end_try(channel, call);
    call->status = status;
    snprintf(call->error, sizeof call->error, "%s", kvf_last_error());
}

static void start_try(struct channel *channel, struct call *call, CURL **slot)
{
    call->attempts++;
    call->answer = (struct answer){.http_status = 0};
    call->tape = (struct tape){.vector = call->vectors};
    call->curl_error[0] = '\0';
    if (!*slot)
        *slot = curl_easy_init();
    call->credentials = credentials_take(&channel->store->account);
    char *url = call_sign(channel->store, call);
    if (url && *slot && set_up(&channel->store->account, *slot, call, url) &&
        curl_multi_add_handle(channel->multi, *slot) == CURLM_OK)
        call->handle = *slot;
    else
        give_up(channel, call,
                url && *slot ? KVF_FAIL(KVF_ERR_BACKEND, "libcurl cannot start a request")
                             : FAIL_NO_MEMORY("a request to the store"));
    call->progress_ns = call->heard_ns = clock_ns();
    free(url);
}

/* Doubling, and at random within its upper half so that clients spread out. */
static uint64_t backoff_ns(const struct call *call)
{
    uint64_t longest = min_u64(FIRST_BACKOFF_NS << (call->attempts - 1), LONGEST_BACKOFF_NS);
    uint64_t asked = min_u64(call->answer.retry_after_s, LONGEST_BACKOFF_NS / SECOND) * SECOND;
    return max_u64(asked, longest - randombytes_uniform((uint32_t)(longest / 2)));
}

static void judge_ended_tries(struct channel *channel)
{
    struct account *account = &channel->store->account;
    int left;
    for (const CURLMsg *news; (news = curl_multi_info_read(channel->multi, &left));) {
        char *owner = NULL;
        curl_easy_getinfo(news->easy_handle, CURLINFO_PRIVATE, &owner);
        struct call *call = (void *)owner;
        call->may_pass = call_judge(account, call, news->data.result);
        /* The answer to a HEAD names no cause, and a refused upload may only break off. */
        bool is_renewed = call->status && call->status != KVF_ERR_NOT_FOUND &&
                          credentials_renew(account, call->credentials);
        end_try(channel, call);
        size_t used = strlen(call->error);
        if ((call->may_pass || is_renewed) && call->attempts < account->attempts + is_renewed) {
            kvf_log(KVF_LOG_DEBUG, "OBJ tries a %s again: %s", call->method, call->error);
            call->status = KVF_IN_PROGRESS;
            call->not_before_ns = call->may_pass ? clock_ns() + backoff_ns(call) : 0;
        } else if (call->status && call->attempts > 1) {
            snprintf(call->error + used, sizeof call->error - used, ", after %u attempts",
                     call->attempts);
        }
    }
}

/* The time for which a try has stalled, once that is too long. Headers, blanks and an error's text
 * are signs of life but no progress, since a server could send them for ever. */
static uint64_t passed_limit_ns(const struct call *call, uint64_t stall_ns, uint64_t now)
{
    uint64_t stalls = call->may_take_long ? STALLS_FOR_LONG_CALL : 1;
    if (now - call->heard_ns > stall_ns)
        return stall_ns;
    return (now - call->progress_ns) / stalls > stall_ns ? stalls * stall_ns : 0;
}

/* Starts, stops or leaves one call. `stopped_ns` is zero until the batch has been stopped. */
static void tend(struct channel *channel, struct patience patience, uint64_t stopped_ns,
                 struct call *call, CURL **slot)
{
    uint64_t now = clock_ns();
    bool is_awaited = call->handle && call->is_worth_awaiting &&
                      call->tape.position == call->length && now < stopped_ns + GRACE_NS;
    uint64_t stalled_ns = call->handle ? passed_limit_ns(call, patience.stall_ns, now) : 0;
    if (stopped_ns && !is_awaited)
        give_up(channel, call, KVF_FAIL(KVF_ERR_CANCELED, "it was stopped"));
    else if (now >= patience.deadline_ns)
        give_up(channel, call,
                KVF_FAIL(KVF_ERR_STALLED, "%s", *call->error ? call->error : "no answer came"));
    else if (stalled_ns)
        give_up(channel, call,
                KVF_FAIL(KVF_ERR_STALLED,
                         "%.100s has stalled for %" PRIu64 " ms (KVFERRY_STALL_TIMEOUT_MS)",
                         channel->store->account.origin, stalled_ns / MILLISECOND));
    else if (!call->handle && now >= call->not_before_ns)
        start_try(channel, call, slot);
}

static size_t count_running(const struct call *calls, size_t count)
{
    size_t running = 0;
    for (size_t i = 0; i < count; i++)
        running += calls[i].status == KVF_IN_PROGRESS;
    return running;
}

void calls_run(struct channel *channel, struct patience patience, struct call *calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        calls[i].status = KVF_IN_PROGRESS;
    bool was_blocked = pipe_signal_hold();
    for (uint64_t stopped_ns = 0;;) {
        if (!stopped_ns && patience.batch && batch_is_stopped(patience.batch))
            stopped_ns = clock_ns();
        for (size_t i = 0; i < count; i++) {
            if (calls[i].status == KVF_IN_PROGRESS)
                tend(channel, patience, stopped_ns, &calls[i], &channel->handles[i]);
        }
        int unfinished = 0;
        CURLMcode result = curl_multi_perform(channel->multi, &unfinished);
        judge_ended_tries(channel);
        if (!count_running(calls, count))
            break;
        if (!result)
            result = curl_multi_poll(channel->multi, NULL, 0, POLL_MS, NULL);
        for (size_t i = 0; result && i < count; i++) {
            if (calls[i].status == KVF_IN_PROGRESS)
                give_up(channel, &calls[i],
                        KVF_FAIL(KVF_ERR_BACKEND, "libcurl: %s", curl_multi_strerror(result)));
        }
    }
    pipe_signal_discard(was_blocked);
}

kvf_status call_run(struct channel *channel, struct patience patience, struct call *call)
{
    calls_run(channel, patience, call, 1);
    return call->status ? KVF_FAIL(call->status, "%s", call->error) : KVF_OK;
}
