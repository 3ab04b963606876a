/* The OBJ backend: S3 through libcurl. */
#ifndef KVF_BACKENDS_OBJ_OBJ_H
#define KVF_BACKENDS_OBJ_OBJ_H

#include "backends/obj/crc.h"
#include "backends/obj/fetcher/protocol.h"
#include "base/error.h"
#include "base/iov.h"
#include "base/list.h"
#include "sys/clock.h"

#include <kvferry/storage.h>

#include <curl/curl.h>
#include <stdatomic.h>

#define MAX_KEY_BYTES 1024
#define MAX_PREFIX_BYTES 255 /* of an endpoint's path */
#define MAX_STEPS 9          /* a source, and the roles that follow it */
#define MAX_PARTS 10000
#define MAX_UPLOAD_ID_BYTES 1024
#define MAX_CALLS_AT_ONCE 16
#define ETAG_BYTES 128
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
/* An object that went up in parts has this header, with a random value that tells which upload. */
#define NONCE_HEADER "x-amz-meta-kvferry-upload"
#define NONCE_BYTES 33
#define CRC32C_HEADER "x-amz-checksum-crc32c"
/* The same, as metadata: servers that ignore checksums keep that, and ranges bring it too. */
#define OWN_CRC_HEADER "x-amz-meta-kvferry-crc32c"
#define CRC_TYPE_HEADER "x-amz-checksum-type"
#define CRC_TEXT_BYTES 13

enum {
    ACCESS_KEY,
    SECRET_KEY,
    SESSION_TOKEN, /* may be NULL */
    CREDENTIAL_PARTS
};

/* Immutable. Each attempt holds a reference to the credentials that signed it. */
struct credentials {
    atomic_uint references;
    const char *parts[CREDENTIAL_PARTS];
    struct kept_text *texts; /* that the parts point into */
};

enum profile_file_kind {
    CREDENTIALS_FILE,
    CONFIG_FILE,
    PROFILE_FILES
};

/* The AWS profile's name and files, fixed at the start, since the environment may change later. */
struct profile {
    const char *name;
    bool was_chosen;
    struct profile_file {
        const char *path; /* NULL where it lies in a home that we lack */
        bool was_chosen;
    } files[PROFILE_FILES];
};

/* One series of lookups. Each returns NULL for a value that is absent or empty. After the first
 * failure all of them do, and `status` and kvf_last_error() keep that failure. */
struct settings {
    const kvf_options *options;
    const struct profile *profile;
    char *const *environment;         /* NULL for the process's own */
    struct ini *files[PROFILE_FILES]; /* from profile_load() */
    struct kept_text *texts;          /* all that was returned, for kept_texts_free() */
    kvf_status status;
};

/* The places of one setting, in order. Any may be NULL. */
struct setting_names {
    const char *option;
    const char *variables[2];
    const char *key; /* of the profile */
};

/* Either plain keys, or the steps that fetch some, which may begin with those keys. */
struct source {
    const char *description;
    const char *keys[CREDENTIAL_PARTS];
    const char *steps[MAX_STEPS][STEP_ARGUMENTS];
    size_t step_count;
    const char *sts_url;
};

/* One run of the program that fetches credentials. */
struct fetch {
    pid_t pid;
    int fd;
    uint64_t started_ns;
    size_t length;
    char answer[MAX_ANSWER_BYTES];
};

struct renewal {
    const char *source;  /* its description */
    char **environment;  /* as it was at the start; NULL where the credentials never change */
    const char *fetcher; /* the program's path; NULL for plain keys */

    pthread_mutex_t lock; /* of the rest */
    struct credentials *credentials;
    struct fetch *fetch;
    uint64_t asked_ns, due_ns, usable_until_ns; /* since 1970 */
    uint64_t polled_ns, not_before_ns, next_doubt_ns;
    char failure[ERROR_TEXT_BYTES]; /* of the latest renewal */
};

/* Where the store is, and who we are to it. Absent strings are NULL. */
struct account {
    struct kept_text *texts; /* that its strings point into */
    const char *origin;      /* scheme://host[:port], with the bucket where addressing is virtual */
    const char *host;        /* as in origin */
    const char *path;        /* what comes before "/key" */
    const char *bucket, *region, *ca_bundle;
    bool bucket_in_host, sends_checksums, checks_downloads;
    unsigned attempts;
    struct profile profile;
    struct renewal renewal;
};

/* The calls whose checksum headers a server takes or refuses together. */
enum checksum_use {
    FOR_READS,
    FOR_OBJECTS,
    FOR_PARTS,
    CHECKSUM_USES
};

struct store {
    struct account account;
    bool signs_bodies, escapes_keys;
    unsigned threads;
    uint64_t part_bytes;
    char route_reason[120];
    char why_unusable[ERROR_TEXT_BYTES]; /* empty, unless it was started without settings */
    atomic_bool bucket_exists, refuses_checksums[CHECKSUM_USES];

    pthread_mutex_t lock;       /* of the rest */
    struct list spare_channels; /* for queries */
    struct list abandoned;      /* uploads that could not be aborted yet */
    struct list late_puts;
    uint64_t next_sweep_ns; /* of the abandoned uploads; NEVER during a sweep */
};

static inline kvf_status store_check_usable(const struct store *store)
{
    return store->why_unusable[0] ? KVF_FAIL(KVF_ERR_BACKEND, "%s", store->why_unusable) : KVF_OK;
}

/* One thread's connections, which stay open from call to call. It starts as zeros. */
struct channel {
    struct list node;
    CURLM *multi;
    CURL *handles[MAX_CALLS_AT_ONCE];
    int sockets[2 * MAX_CALLS_AT_ONCE];
    size_t socket_count;
};

/* The response to one attempt. */
struct response {
    long http_status;
    char etag[ETAG_BYTES], nonce[NONCE_BYTES];
    char own_crc[CRC_TEXT_BYTES], server_crc[CRC_TEXT_BYTES];
    enum crc_kind server_crc_kind;
    bool says_full_object;
    uint64_t crc; /* of the object's bytes so far */
    bool has_range, has_length;
    uint64_t range_first, range_last, object_length;
    int64_t modified_s;
    uint64_t retry_after_s;
    uint64_t text_bytes; /* including those that did not fit */
    char text[4096];
};

/* One S3 operation, with its retries. */
struct call {
    const char *method;
    const char *key;             /* NULL for the bucket */
    const char *query;           /* NULL, or in canonical form */
    const struct iovec *vectors; /* the body, or a GET's destination, where NULL discards */
    uint64_t offset, length;
    const char *nonce;      /* NULL, or one to send */
    uint64_t checked_bytes; /* 0, or to ask for checksums: what the request reads of the object */
    uint64_t not_before_ns; /* of the next attempt */
    bool may_take_long;     /* as long as the server shows signs of life */
    bool is_worth_awaiting; /* for a moment after a stop: only its response lets us clean up */

    kvf_status status;
    bool is_transient; /* the latest attempt failed in a way that a later one might not */
    char code[64];     /* S3's name for the latest refusal */
    char message[200]; /* and its words */
    char error[ERROR_TEXT_BYTES - 100];
    char body_crc[CRC_TEXT_BYTES]; /* of a PUT that carries one */
    bool has_checksum_headers;     /* in the latest attempt */
    struct response response;
    unsigned attempts;
    struct iov_cursor cursor;

    /* Private to http.c and the callbacks that it gives libcurl. */
    CURL *handle; /* while an attempt runs */
    struct curl_slist *headers;
    struct credentials *credentials;
    bool was_refused; /* with credentials that are being replaced */
    unsigned silences;
    uint64_t silent_ns;             /* of the attempts just before, which counts as stalled */
    uint64_t reached;               /* the furthest that any of them came in the body */
    uint64_t waiting_since_ns;      /* for credentials, or 0 */
    uint64_t unacknowledged;        /* bytes in the channel's sockets, at the latest look */
    uint64_t progress_ns, heard_ns; /* of the latest bytes of a body that we want, and of any */
    char curl_error[CURL_ERROR_SIZE];
};

/* Where calls run, and what ends them early. */
struct session {
    struct store *store;
    struct channel *channel;
    const struct kvf_batch *batch; /* NULL, or the one that the calls stop with */
    uint64_t deadline_ns;
    uint64_t attempts; /* of all its calls so far */
};

static inline struct session session_of(const struct kvf_batch *batch)
{
    return (struct session){batch->backend, batch->channel, batch, NEVER, 0};
}

static inline bool call_is(const struct call *call, const char *method)
{
    return strcmp(call->method, method) == 0;
}

/* account.c. Free the account whatever the result. No error quotes a secret. */
kvf_status account_read(const kvf_options *options, struct account *account);
void account_free(struct account *account);

/* settings.c */
/* Fails with KVF_ERR_BACKEND, unless an earlier failure stands. */
void settings_fail(struct settings *settings, const char *format, ...) KVF_PRINTF(2);
/* These three return zeroed memory, a text, and a copy of a text that may be NULL. */
void *settings_reserve(struct settings *settings, size_t bytes);
char *settings_format(struct settings *settings, const char *format, ...) KVF_PRINTF(2);
const char *settings_keep(struct settings *settings, const char *text);
char **settings_keep_environment(struct settings *settings);
/* Looks in the environment, and then in kvferry's settings file. */
const char *settings_variable(struct settings *settings, const char *name);
const char *settings_look_up(struct settings *settings, struct setting_names names);
bool settings_switch(struct settings *settings, const char *variable, const char *key);
/* Wipes them first, since some are secrets. */
void kept_texts_free(struct kept_text *texts);

/* endpoint.c */
/* Needs the account's bucket and region. */
void endpoint_read(struct settings *settings, struct account *account);
const char *endpoint_of_sts(struct settings *settings, const char *region);

/* source.c. A source starts as zeros. */
/* Finds keys in the options or variables, which never change. */
bool source_find_fixed(struct settings *settings, struct source *source);
void source_find(struct settings *settings, const char *region, struct source *source);
void keys_check(struct settings *settings, const char *source, const char *const *keys);

/* fetch.c */
const char *fetcher_locate(struct settings *settings);
/* NULL, with the settings' status, on failure. */
struct fetch *fetch_start(struct settings *settings, const struct account *account,
                          const struct source *source);
/* Takes what has arrived of the answer. */
bool fetch_has_ended(struct fetch *fetch);
/* Ends the program if it still runs. NULL is ignored. */
void fetch_free(struct fetch *fetch);

/* credentials.c */
/* Finds the source, and asks it nothing yet. */
void credentials_start(struct settings *settings, struct account *account);
void credentials_stop(struct account *account);
/* Gives a reference. KVF_IN_PROGRESS: they are being fetched, so ask again. A caller whose last
 * ones were refused waits for any fetch, and shares its failure. */
kvf_status credentials_take(struct account *account, bool were_refused, struct credentials **out);
void credentials_drop(struct credentials *credentials);
/* Follows a failed attempt. Returns whether the next may have other credentials than `used`. */
bool credentials_doubt(struct account *account, const struct credentials *used, bool were_refused);

/* profile.c. A key that is indented below `s3 =` has the name "s3.key". */
void profile_locate(struct settings *settings, struct profile *profile);
void profile_load(struct settings *settings);
void profile_unload(struct settings *settings);
/* Fails if neither file has it. */
void profile_require(struct settings *settings, const char *profile);
const char *profile_read_file(struct settings *settings, enum profile_file_kind file,
                              const char *profile, const char *name);
/* Looks in AWS's credentials file, and then in its config file. */
const char *profile_read(struct settings *settings, const char *profile, const char *name);
/* Looks in the section that the chosen profile's key `services` names. */
const char *profile_read_service_endpoint(struct settings *settings, const char *service);

/* checksum.c. An object without a checksum passes every check. */
/* Sets the call's body_crc and has_checksum_headers. */
void checksum_prepare(const struct store *store, struct call *call);
/* Follows a failed attempt. True if the server refused those headers, which are then left out. */
bool checksum_give_way(struct store *store, const struct call *call);
void checksum_take_header(struct response *response, const char *name, const char *value);
void checksum_take_body(struct call *call, const char *data, size_t length);
/* Checks a GET that has brought a whole object. */
kvf_status checksum_check_response(const struct call *call);
/* Counts a GET. True, with the object's CRC32C, if that is now complete and still unchecked. */
bool checksum_add_range(struct kvf_object *object, const struct call *call, uint32_t *crc_out);
/* Checks that CRC against the response to a HEAD, or to a GET with OWN_CRC_HEADER. */
kvf_status checksum_check_object(const struct call *call, uint32_t crc);

/* key.c */
kvf_status key_for_store(const struct store *store, const char *key,
                         char stored[MAX_KEY_BYTES + 1]);

/* late_puts.c */
/* False when out of memory. */
bool late_puts_add(struct store *store, const char *key, uint64_t until_ns);
/* The time before which nothing may replace the object, or 0. */
uint64_t late_puts_end_ns(struct store *store, const char *key);
void late_puts_free(struct store *store);

/* sign.c */
/* Percent-encodes. `to` needs three times the text's length, and one. Returns its end. */
char *uri_encode(char *to, const char *text, bool keep_slashes);
/* `to` needs twice the length, and one. */
void hex_encode(char *to, const uint8_t *bytes, size_t length);
/* Gives the call's URL, which the caller frees, and sets its headers. NULL when out of memory. */
char *call_sign(const struct store *store, struct call *call);

/* response.c */
size_t call_take_header(char *data, size_t size, size_t count, void *argument);
size_t call_take_body(char *data, size_t size, size_t count, void *argument);
size_t call_give_body(char *data, size_t size, size_t count, void *argument);
int call_rewind(void *argument, curl_off_t offset, int origin);
/* Sets the status, the error and is_transient of an attempt that has ended. */
void call_classify(const struct account *account, struct call *call, CURLcode result);
/* Copies the text of an XML element. False where there is none, or it does not fit. */
bool response_find(const struct response *response, const char *element, char *text,
                   size_t capacity);

/* http.c */
void channel_close(void *backend, void *state);
/* Runs up to MAX_CALLS_AT_ONCE calls to their ends. */
void calls_run(struct session *session, struct call *calls, size_t count);
/* Runs one call, and leaves its error in kvf_last_error(). */
kvf_status call_run(struct session *session, struct call *call);

/* objects.c */
void objects_run(struct kvf_batch *batch);
kvf_status objects_query(const struct kvf_batch *batch, const char *const *keys, size_t count,
                         struct kvf_stored *answers);

/* upload.c */
kvf_status upload_part(struct session *session, const char *key);
kvf_status upload_commit(const struct kvf_batch *batch, bool keep);
/* True for one caller at a time, who must then sweep. */
bool uploads_want_sweep(struct store *store);
/* Tries again to abort the uploads that were abandoned. The last time, it logs those that stay. */
void uploads_sweep(struct store *store, struct channel *channel, bool is_last_time);

#endif
