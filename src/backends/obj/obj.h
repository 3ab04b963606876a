/* The OBJ backend: S3 through libcurl. */
#ifndef KVF_BACKENDS_OBJ_OBJ_H
#define KVF_BACKENDS_OBJ_OBJ_H

#include "base/error.h"
#include "base/iov.h"
#include "base/list.h"
#include "sys/clock.h"

#include <kvferry/storage.h>

#include <curl/curl.h>
#include <stdatomic.h>

#define MAX_KEY_BYTES 1024
#define MAX_PARTS 10000
#define MAX_UPLOAD_ID_BYTES 1024
#define MAX_CALLS_AT_ONCE 16
#define ETAG_BYTES 128
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
/* An object that went up in parts has this header, with a random value that tells which upload. */
#define NONCE_HEADER "x-amz-meta-kvferry-upload"
#define NONCE_BYTES 33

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
    struct kept_text *texts; /* all that was returned, for kept_texts_free() */
    kvf_status status;
};

/* Where the store is, and who we are to it. Absent strings are NULL. */
struct account {
    struct kept_text *texts; /* that its strings point into */
    const char *origin;      /* scheme://host[:port], with the bucket where addressing is virtual */
    const char *host;        /* within origin */
    const char *bucket, *region, *ca_bundle;
    bool bucket_in_host;
    unsigned attempts;
    struct profile profile;
    bool follows_profile; /* for its credentials */
    pthread_mutex_t lock; /* of the credentials */
    struct credentials *credentials;
};

struct store {
    struct account account;
    bool signs_bodies, escapes_keys;
    unsigned threads;
    uint64_t part_bytes;
    char route_reason[120];
    char why_unusable[ERROR_TEXT_BYTES]; /* empty, unless it was started without settings */
    atomic_bool bucket_exists;

    pthread_mutex_t lock;       /* of the rest */
    struct list spare_channels; /* for queries */
    struct list abandoned;      /* uploads that could not be aborted yet */
    uint64_t next_sweep_ns;     /* of the abandoned uploads; NEVER during a sweep */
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
};

/* The response to one attempt. */
struct response {
    long http_status;
    char etag[ETAG_BYTES], nonce[NONCE_BYTES];
    bool has_range;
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
    bool may_take_long;     /* as long as the server shows signs of life */
    bool is_worth_awaiting; /* for a moment after a stop: only its response lets us clean up */

    kvf_status status;
    bool is_transient; /* the latest attempt failed in a way that a later one might not */
    char code[64];     /* S3's name for the latest refusal */
    char error[400];
    struct response response;
    unsigned attempts;
    struct iov_cursor cursor;

    /* Private to http.c and the callbacks that it gives libcurl. */
    CURL *handle; /* while an attempt runs */
    struct curl_slist *headers;
    struct credentials *credentials;
    uint64_t not_before_ns;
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
/* Returns a copy of the text, which may be NULL. */
const char *settings_keep(struct settings *settings, const char *text);
/* Looks in the environment, and then in kvferry's settings file. */
const char *settings_variable(struct settings *settings, const char *name);
/* Wipes them first, since some are secrets. */
void kept_texts_free(struct kept_text *texts);

/* credentials.c */
/* Sets or replaces the account's credentials. Without options it reads the profile alone. */
kvf_status credentials_read(const kvf_options *options, struct account *account);
struct credentials *credentials_take(struct account *account);
void credentials_drop(struct credentials *credentials);
/* Reads the profile again. Returns whether the credentials now differ from `used`. */
bool credentials_renew(struct account *account, const struct credentials *used);

/* profile.c */
void profile_locate(struct settings *settings, struct profile *profile);
/* Reads several keys from one version of the file. The values start as NULL. A key that is
 * indented below `s3 =` has the name "s3.key". */
void profile_read_file(struct settings *settings, enum profile_file_kind file,
                       const char *const *names, size_t count, const char **values);
/* Looks in AWS's credentials file, and then in its config file. */
const char *profile_read(struct settings *settings, const char *name);
/* Returns S3's endpoint in the section that the profile's key `services` names. */
const char *profile_read_service_endpoint(struct settings *settings);

/* key.c */
kvf_status key_for_store(const struct store *store, const char *key,
                         char stored[MAX_KEY_BYTES + 1]);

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
