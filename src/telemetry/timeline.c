/* The file is in Chrome's Trace Event Format: a JSON array, which may lack its closing bracket,
 * with one event on each line. A thread for each agent appends whole lines under a lock on the
 * file. */
#include "telemetry/timeline.h"

#include "base/codec.h"
#include "base/error.h"
#include "base/settings.h"
#include "sys/clock.h"
#include "sys/fork.h"
#include "sys/identity.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FIRST_LINE "[{\"name\":\"kvferry\",\"ph\":\"M\",\"pid\":0,\"args\":{}}"
#define MAX_RECORDS 4096             /* that wait for the thread */
#define GATHER_NS (20 * MILLISECOND) /* between writes, and so what a kill can lose */
#define CLOSE_TIMEOUT_NS (2 * SECOND)
#define WRITE_BYTES (64 * KIB)
#define MAX_LINE_BYTES 4096

struct record {
    struct report report;
    char peer[KVF_MAX_NAME_BYTES + 1];
};

struct timeline {
    atomic_uint references; /* the agent, and the thread, which a dead disk may keep for longer */
    atomic_uint is_awake, is_closing, has_ended; /* futexes */

    pthread_mutex_t lock; /* of the next three */
    struct record *waiting;
    size_t count;
    uint64_t dropped;

    /* The thread's. */
    struct record *taken;
    struct writer text;
    char *path;
    int fd;
    uint64_t max_bytes, last_id;
    unsigned pid; /* random, since containers have the same ones */
};

static void print(struct writer *text, const char *format, ...) KVF_PRINTF(2);
static void print(struct writer *text, const char *format, ...)
{
    char piece[512];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    write_raw(text, piece, min_u64((size_t)length, sizeof piece - 1));
}

/* Names need not be UTF-8, so each byte beyond ASCII stands for the character of that number. */
static void print_escaped(struct writer *text, const char *name)
{
    for (const unsigned char *at = (const unsigned char *)name; *at; at++) {
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            print(text, "\\u%04x", *at);
        else
            write_raw(text, at, 1);
    }
}

/* Leaves the event open, within its name. Each ends the line before it, since a comma at the end of
 * the file would not be JSON even with the bracket. */
static void begin_event(struct timeline *timeline, char type, uint64_t at_ns)
{
    print(&timeline->text,
          ",\n{\"ph\":\"%c\",\"cat\":\"kvferry\",\"pid\":%u,\"id2\":{\"local\":\"%" PRIu64
          "\"},\"ts\":%" PRIu64 ".%03" PRIu64 ",\"name\":\"",
          type, timeline->pid, timeline->last_id, at_ns / MICROSECOND, at_ns % MICROSECOND);
}

static void begin_request_event(struct timeline *timeline, const struct record *record, char type,
                                uint64_t at_ns)
{
    begin_event(timeline, type, at_ns);
    print(&timeline->text, record->report.op == KVF_READ ? "READ from " : "WRITE to ");
    print_escaped(&timeline->text, record->peer);
}

/* The phases take turns many times, so their totals are drawn one after another. */
static void print_request(struct timeline *timeline, const struct record *record)
{
    const struct report *report = &record->report;
    struct writer *text = &timeline->text;
    char sentence[BOTTLENECK_BYTES];
    const char *kind = report_bottleneck(report, sentence);
    uint64_t at_ns = report->start_ns;
    timeline->last_id++;
    begin_request_event(timeline, record, 'b', at_ns);
    print(text,
          "\",\"args\":{\"bytes\":%" PRIu64 ",\"status\":\"%s\",\"route\":\"%s\","
          "\"bottleneck_kind\":\"%s\",\"bottleneck\":\"",
          report->bytes, kvf_status_name(report->status), kvf_route_name(report->route), kind);
    print_escaped(text, sentence);
    print(text, "\"}}");
    for (enum phase phase = PHASE_QUEUED; phase < PHASES; phase++) {
        if (!report->stats.ns[phase])
            continue;
        begin_event(timeline, 'b', at_ns);
        print(text, "%s\"}", phase_names[phase]);
        at_ns += report->stats.ns[phase];
        begin_event(timeline, 'e', at_ns);
        print(text, "%s\"}", phase_names[phase]);
    }
    begin_request_event(timeline, record, 'e', at_ns);
    print(text, "\"}");
}

/* Returns the length of the file without the last event, if a writer that died left half of it. */
static off_t whole_length(int fd, off_t length)
{
    char tail[MAX_LINE_BYTES];
    off_t start = length - (off_t)min_u64((uint64_t)length, sizeof tail);
    ssize_t count = pread(fd, tail, (size_t)(length - start), start);
    off_t whole = start ? length : 0;
    int depth = 0;
    bool is_quoted = false;
    for (ssize_t i = 0; i < count; i++) {
        if (tail[i] == '\n') {
            whole = start + i - 1;
            depth = 0;
            is_quoted = false;
        }
        is_quoted ^= tail[i] == '"';
        depth += is_quoted ? 0 : (tail[i] == '{') - (tail[i] == '}');
        if (tail[i] == '}' && !is_quoted && !depth)
            whole = start + i + 1;
    }
    return whole;
}

static kvf_status write_at(int fd, const void *data, size_t length, off_t *offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t written = pwrite(fd, (const char *)data + done, length - done, *offset);
        if (written <= 0)
            return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot write");
        done += (size_t)written;
        *offset += written;
    }
    return KVF_OK;
}

static kvf_status append_locked(struct timeline *timeline)
{
    const struct writer *text = &timeline->text;
    struct stat file;
    if (fstat(timeline->fd, &file))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot look at it");
    off_t end = whole_length(timeline->fd, file.st_size);
    if ((uint64_t)end + sizeof FIRST_LINE + text->length > timeline->max_bytes)
        return KVF_FAIL(KVF_ERR_LIMIT, "it would grow past KVFERRY_TRACE_MIB");
    if (end < file.st_size && ftruncate(timeline->fd, end))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot remove half an event");
    off_t at = end;
    kvf_status status = at ? KVF_OK : write_at(timeline->fd, FIRST_LINE, strlen(FIRST_LINE), &at);
    if (!status)
        status = write_at(timeline->fd, text->data, text->length, &at);
    if (status && ftruncate(timeline->fd, end))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot write, nor remove half a request");
    return status;
}

static kvf_status append(struct timeline *timeline)
{
    if (timeline->text.failed)
        return FAIL_NO_MEMORY("a timeline");
    if (flock(timeline->fd, LOCK_EX))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot lock it");
    kvf_status status = append_locked(timeline);
    flock(timeline->fd, LOCK_UN);
    timeline->text.length = 0;
    return status;
}

static kvf_status write_waiting(struct timeline *timeline)
{
    pthread_mutex_lock(&timeline->lock);
    struct record *records = timeline->waiting;
    size_t count = timeline->count;
    uint64_t dropped = timeline->dropped;
    timeline->waiting = timeline->taken;
    timeline->count = timeline->dropped = 0;
    atomic_store(&timeline->is_awake, false);
    pthread_mutex_unlock(&timeline->lock);

    timeline->taken = records;
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < count; i++) {
        print_request(timeline, &records[i]);
        status = timeline->text.length >= WRITE_BYTES ? append(timeline) : KVF_OK;
    }
    if (dropped) {
        timeline->last_id++;
        begin_event(timeline, 'n', clock_ns());
        print(&timeline->text, "dropped requests\",\"args\":{\"count\":%" PRIu64 "}}", dropped);
    }
    return status || !(timeline->text.length || timeline->text.failed) ? status : append(timeline);
}

static void *run(void *argument)
{
    struct timeline *timeline = argument;
    kvf_status status = KVF_OK;
    for (bool is_last = false; !status && !is_last;) {
        is_last = atomic_load(&timeline->is_closing);
        status = write_waiting(timeline);
        if (status || atomic_load(&timeline->is_closing))
            continue;
        futex_wait(&timeline->is_awake, false, NEVER);
        futex_wait(&timeline->is_closing, false, clock_ns() + GATHER_NS);
    }
    if (status)
        kvf_log(KVF_LOG_WARN, "the timeline in %s ends here: %s", timeline->path, kvf_last_error());
    close_fd(&timeline->fd);
    atomic_store(&timeline->has_ended, true);
    futex_wake(&timeline->has_ended);
    timeline_free(timeline);
    return NULL;
}

/* A FIFO must not block, and a file of another kind must not be spoilt. */
static kvf_status open_file(struct timeline *timeline)
{
    uint64_t mode = 0;
    kvf_status status = kvf_setting_number("KVFERRY_FILE_MODE", &mode);
    if (!status)
        status = kvf_setting_number("KVFERRY_TRACE_MIB", &timeline->max_bytes);
    if (status)
        return status;
    timeline->max_bytes *= MIB;
    timeline->fd = open_uninherited(AT_FDCWD, timeline->path,
                                    O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK, (mode_t)mode);
    struct stat file;
    if (timeline->fd < 0 || fstat(timeline->fd, &file))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot open %s, which KVFERRY_TRACE_FILE names",
                          timeline->path);
    char start[sizeof FIRST_LINE - 1];
    ssize_t count = S_ISREG(file.st_mode) ? pread(timeline->fd, start, sizeof start, 0) : -1;
    if (count < 0 || memcmp(start, FIRST_LINE, (size_t)count) != 0)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "KVFERRY_TRACE_FILE names %s, which exists and is no timeline",
                        timeline->path);
    return KVF_OK;
}

static kvf_status start(struct timeline *timeline, const char *agent_name)
{
    uint64_t random = 0;
    kvf_status status = setting_blame("KVFERRY_TRACE_FILE", open_file(timeline));
    if (!status)
        status = random_id(&random);
    if (status)
        return status;
    timeline->pid = (unsigned)(random % (INT32_MAX - 1)) + 1;
    print(&timeline->text,
          ",\n{\"ph\":\"M\",\"pid\":%u,\"name\":\"process_name\",\"args\":{\"name\":\"",
          timeline->pid);
    print_escaped(&timeline->text, agent_name);
    print(&timeline->text, "\"}}");
    timeline->waiting = malloc(MAX_RECORDS * sizeof *timeline->waiting);
    timeline->taken = malloc(MAX_RECORDS * sizeof *timeline->taken);
    if (!timeline->waiting || !timeline->taken)
        return FAIL_NO_MEMORY("a timeline");

    pthread_t thread;
    timeline->references++;
    status = thread_start("kvferry-trace", run, timeline, &thread);
    if (status)
        timeline->references--;
    else
        pthread_detach(thread);
    return status;
}

kvf_status timeline_open(const char *agent_name, struct timeline **timeline_out)
{
    char *path = NULL;
    kvf_status status = kvf_setting("KVFERRY_TRACE_FILE", &path);
    struct timeline *timeline = !status && path && *path ? calloc(1, sizeof *timeline) : NULL;
    if (!timeline) {
        status = !status && path && *path ? FAIL_NO_MEMORY("a timeline") : status;
        free(path);
        return status;
    }
    pthread_mutex_init(&timeline->lock, NULL);
    timeline->references = 1;
    timeline->path = path;
    timeline->fd = -1;
    status = start(timeline, agent_name);
    if (status)
        timeline_free(timeline);
    else
        *timeline_out = timeline;
    return status;
}

static void wake(struct timeline *timeline)
{
    if (!atomic_exchange(&timeline->is_awake, true))
        futex_wake(&timeline->is_awake);
}

void timeline_add(struct timeline *timeline, const char *peer, const struct report *report)
{
    pthread_mutex_lock(&timeline->lock);
    if (timeline->count < MAX_RECORDS) {
        struct record *record = &timeline->waiting[timeline->count++];
        record->report = *report;
        memcpy(record->peer, peer, strlen(peer) + 1);
    } else {
        timeline->dropped++;
    }
    pthread_mutex_unlock(&timeline->lock);
    wake(timeline);
}

void timeline_close(struct timeline *timeline)
{
    if (!timeline)
        return;
    atomic_store(&timeline->is_closing, true);
    futex_wake(&timeline->is_closing);
    wake(timeline);
    uint64_t deadline_ns = clock_ns() + CLOSE_TIMEOUT_NS;
    while (!atomic_load(&timeline->has_ended) && clock_ns() < deadline_ns)
        futex_wait(&timeline->has_ended, false, deadline_ns);
    if (!atomic_load(&timeline->has_ended))
        kvf_log(KVF_LOG_WARN,
                "the timeline in %s may lack its end, since the file is slow or locked",
                timeline->path);
}

void timeline_free(struct timeline *timeline)
{
    if (!timeline || atomic_fetch_sub(&timeline->references, 1) != 1)
        return;
    close_fd(&timeline->fd);
    pthread_mutex_destroy(&timeline->lock);
    free(timeline->waiting);
    free(timeline->taken);
    free(timeline->text.data);
    free(timeline->path);
    free(timeline);
}
