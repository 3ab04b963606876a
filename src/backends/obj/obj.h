/* The OBJ backend: S3 through libcurl. */
#ifndef KVF_BACKENDS_OBJ_OBJ_H
#define KVF_BACKENDS_OBJ_OBJ_H

#include "base/list.h"
#include "storage/driver.h"

#include <curl/curl.h>

#define MOST_KEY_BYTES 1024
#define MOST_PARTS 10000
#define MOST_UPLOAD_ID_BYTES 1024
#define MOST_CALLS_AT_ONCE 16
#define ETAG_BYTES 128
#define SHA256_HEX_BYTES 65
/* An object that went up in parts has this header, with a random value that tells which upload. */
#define MARK_HEADER "x-amz-meta-kvferry-upload"
#define MARK_BYTES 33

enum {
    ACCESS_KEY,
    SECRET_KEY,
    SESSION_TOKEN, /* may be NULL */
    CREDENTIAL_PARTS
};

/* They never change. Each try holds those that it was signed with. */
struct credentials {
    atomic_uint holders;
    char *parts[CREDENTIAL_PARTS];
};

enum profile_file_kind {
    CREDENTIALS_FILE,
    CONFIG_FILE,
    PROFILE_FILES
};

/* What the environment said at the start, since other threads may change it later. */
struct profile {
    char *name;
    struct profile_file {
        char *path; /* NULL where it lies in a home that we lack */
        bool was_chosen;
    } files[PROFILE_FILES];
};

/* Where the store is, and who we are to it. All strings are its own; absent ones are NULL. */
struct account {
    char *origin;     /* scheme://host[:port], with the bucket where addressing is virtual */
    const char *host; /* within origin */
    char *bucket, *region, *ca_bundle;
    bool bucket_in_host;
    unsigned attempts;
    struct profile profile;
    bool follows_profile; /* for its credentials */
    pthread_mutex_t lock; /* of the next */
    struct credentials *credentials;
};

struct store {
    struct account account;
    bool signs_bodies, escapes_keys;
    unsigned threads;
    uint64_t part_bytes;
    char how[120];
    char why_unusable[ERROR_TEXT_BYTES]; /* empty, unless it was started without settings */
    atomic_bool bucket_exists;

    pthread_mutex_t lock;       /* of the rest */
    struct list spare_channels; /* for queries */
    struct list abandoned;      /* uploads that could not be aborted yet */
    uint64_t next_sweep_ns;     /* of those; NEVER during one */
};

static inline kvf_status store_check_usable(const struct store *store)
{
    return store->why_unusable[0] ? KVF_FAIL(KVF_ERR_BACKEND, "%s", store->why_unusable) : KVF_OK;
}

struct stored_object {
    struct stored_file stored;
    char key[];
};

/* Its connections stay open from call to call. */
struct channel {
    struct store *store;
    struct list node;
    CURLM *multi;
    CURL *handles[MOST_CALLS_AT_ONCE];
};

/* A place in a list of vectors. */
struct tape {
    const struct iovec *vector;
    size_t offset;
    uint64_t position;
};

/* What one try has brought. */
struct answer {
    long http_status;
    char etag[ETAG_BYTES], mark[MARK_BYTES];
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
    const char *mark;       /* NULL, or one to send */
    bool may_take_long;     /* as long as the server shows signs of life */
    bool is_worth_awaiting; /* for a moment after a stop: only its answer lets us clean up */

    kvf_status status;
    bool may_pass; /* the latest try failed in a way that a later one might not */
    char code[64]; /* S3's name for the error */
    char error[400];
    struct answer answer;
    unsigned attempts;
    struct tape tape;

    /* http.c's. */
    CURL *handle; /* while a try runs */
    struct curl_slist *headers;
    struct credentials *credentials;
    uint64_t not_before_ns;
    uint64_t progress_ns, heard_ns; /* of the latest bytes of a body that we want, and of any */
    char curl_error[CURL_ERROR_SIZE];
};

struct patience {
    uint64_t stall_ns;         /* 0: never */
    const struct batch *batch; /* NULL, or the one that the calls stop with */
    uint64_t deadline_ns;
};

static inline struct patience patience_of(const struct batch *batch)
{
    return (struct patience){batch->stall_ns, batch, NEVER};
}

static inline const char *key_of(const struct extent *extent)
{
    return CONTAINER_OF(extent->file, struct stored_object, stored)->key;
}

static inline bool call_is(const struct call *call, const char *method)
{
    return strcmp(call->method, method) == 0;
}

/* account.c. Free it whatever the result. No error quotes a secret. */
kvf_status account_read(const kvf_options *options, struct account *account);
void account_free(struct account *account);
/* A copy for the caller to free, or NULL for no text or an empty one. */
kvf_status setting_keep(const char *text, char **value_out);

/* Likewise of an AWS_* variable. The settings file may hold it instead, or is refused for that. */
kvf_status setting_from_variable(const char *name, char **value_out);

/* credentials.c */
kvf_status credentials_read(const kvf_options *options, struct account *account);
struct credentials *credentials_take(struct account *account);
void credentials_drop(struct credentials *credentials);
/* Looks for new ones. Returns whether the account now has others than those that were used. */
bool credentials_renew(struct account *account, const struct credentials *used);

/* profile.c. Free it whatever the result. */
kvf_status profile_locate(struct profile *profile);
void profile_free(struct profile *profile);
/* The values start as NULL, and stay so where there is none. The caller frees them. A key that is
 * indented below `s3 =` has the name "s3.key". */
kvf_status profile_read_file(const struct profile *profile, enum profile_file_kind file,
                             const char *const *names, size_t count, char **values);
/* From AWS's credentials file if that has it, and else from its config file. */
kvf_status profile_read(const struct profile *profile, const char *name, char **value_out);
/* S3's endpoint in the section that the profile's key `services` names, or NULL. */
kvf_status profile_read_service_endpoint(const struct profile *profile, char **endpoint_out);

/* key.c */
kvf_status key_for_store(const struct store *store, const char *key,
                         char stored[MOST_KEY_BYTES + 1]);

/* sign.c */
/* Percent-encodes. `to` needs three times the text's length, and one. Returns its end. */
char *uri_encode(char *to, const char *text, bool keep_slashes);
/* Gives the call's URL, which the caller frees, and sets its headers. NULL when out of memory. */
char *call_sign(const struct store *store, struct call *call);

/* answer.c */
size_t call_take_header(char *data, size_t size, size_t count, void *argument);
size_t call_take_body(char *data, size_t size, size_t count, void *argument);
size_t call_give_body(char *data, size_t size, size_t count, void *argument);
int call_rewind(void *argument, curl_off_t offset, int origin);
/* Sets the status and the error of a try that has ended. Returns whether another might succeed. */
bool call_judge(const struct account *account, struct call *call, CURLcode result);
/* The text of an element of the answer. False where there is none, or it does not fit. */
bool answer_find(const struct answer *answer, const char *element, char *text, size_t capacity);

/* http.c */
kvf_status channel_new(struct store *store, struct channel **channel_out);
void channel_free(struct channel *channel);
/* Runs up to MOST_CALLS_AT_ONCE to their ends. */
void calls_run(struct channel *channel, struct patience patience, struct call *calls, size_t count);
/* Runs one, and leaves its error as the thread's. */
kvf_status call_run(struct channel *channel, struct patience patience, struct call *call);

/* objects.c */
void objects_run(void *state, struct batch *batch);
kvf_status objects_query(void *backend, const struct batch *batch, const char *const *keys,
                         size_t count, struct kvf_stored *answers);

/* upload.c */
kvf_status upload_part(struct channel *channel, struct batch *batch, const struct extent *extent);
kvf_status upload_seal(void *channel, const struct batch *batch, bool keep);
/* True for one caller at a time, who must then sweep. */
bool uploads_want_sweep(struct store *store);
/* Tries again to abort the uploads that were abandoned. The last time, it logs those that stay. */
void uploads_sweep(struct store *store, struct channel *channel, bool is_last_time);

#endif
