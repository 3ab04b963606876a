/* The OBJ backend's options, its start and its tables. */
#include "backends/obj/obj.h"
#include "sys/crypto.h"

#include <stdlib.h>

#define DEFAULT_THREADS 32
#define MIN_PART_BYTES (5 * MIB)
#define MAX_PART_BYTES (5120 * MIB)
#define MAX_OBJECT_BYTES (5 * MIB * MIB)
/* Reading through a gap of this size costs less than another GET. */
#define MAX_GAP_BYTES (256 * KIB)
#define NO_EFFECT "NIXL's. Accepted, with no effect"

static const struct kvf_option_spec options[] = {
    {"bucket", "", "text", "Else AWS_DEFAULT_BUCKET"},
    {"endpoint_override", "", "text",
     "[scheme://]host[:port][/path]; else AWS_ENDPOINT_URL, or the region's"},
    {"scheme", "https", "http|https", "For an endpoint that names none"},
    {"region", "", "text", "Else AWS_REGION, the profile's, or us-east-1"},
    {"access_key", "", "text", "Else AWS_ACCESS_KEY_ID, the profile's, or a role's"},
    {"secret_key", "", "text", "Goes with access_key"},
    {"session_token", "", "text", "Goes with access_key, for temporary credentials"},
    {"use_virtual_addressing", "", "text",
     "true puts the bucket in the host's name; else the profile's addressing_style"},
    {"ca_bundle", "", "text", "Certificates to trust; else AWS_CA_BUNDLE, or the system's"},
    {"req_checksum", "", "text",
     "Uploads carry a CRC32C. With required they do not; supported also signs their SHA-256"},
    {"resp_checksum", "", "text",
     "Whole objects are checked when read. With required they are not"},
    {"num_threads", "0", KVF_TUNING "0 to 256", "Requests to the server at once; 0 means 32"},
    {"part_size", "8388608", KVF_TUNING "5242880 to 5368709120",
     "Bytes in an upload's part or a read's range"},
    {"max_attempts", "", KVF_TUNING "1 to 1000",
     "Tries of each request; else AWS_MAX_ATTEMPTS, or 5"},
    {"escape_keys", "true", "boolean", "Put % before the parts of a key that are empty, . or .."},
    {"crtMinLimit", "0", KVF_TUNING "0 to 18446744073709551615",
     "NIXL's. If not 0, it sets part_size"},
    {"throughput_target_gbps", "10", "text", NO_EFFECT},
    {"accelerated", "false", "boolean",
     "NIXL's. There is no vendor's engine, so it speaks plain S3"},
    {"type", "", "text", NO_EFFECT},
    {NULL, NULL, NULL, NULL},
};

static kvf_status obj_probe(const char **version_out)
{
    static char version[64];
    const curl_version_info_data *curl = curl_version_info(CURLVERSION_NOW);
    if (curl->version_num < 0x074200)
        return KVF_FAIL(KVF_ERR_BACKEND, "libcurl %s is older than 7.66", curl->version);
    snprintf(version, sizeof version, "libcurl %s", curl->version);
    *version_out = version;
    return KVF_OK;
}

static void obj_close(void *backend)
{
    struct store *store = backend;
    struct channel channel = {.multi = NULL};
    uploads_sweep(store, &channel, true);
    channel_close(store, &channel);
    for (struct list *node; (node = list_pop(&store->spare_channels));) {
        channel_close(store, CONTAINER_OF(node, struct channel, node));
        free(CONTAINER_OF(node, struct channel, node));
    }
    late_puts_free(store);
    account_free(&store->account);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static bool curl_started;

static void start_curl(void)
{
    curl_started = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
}

static kvf_status obj_open(const kvf_options *values, void **backend_out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (crypto_load("OBJ"))
        return KVF_ERR_BACKEND;
    pthread_once(&once, start_curl);
    if (!curl_started)
        return KVF_FAIL(KVF_ERR_BACKEND, "libcurl cannot start");
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a backend");
    pthread_mutex_init(&store->lock, NULL);
    list_init(&store->spare_channels);
    list_init(&store->abandoned);
    list_init(&store->late_puts);
    kvf_status status = account_read(values, &store->account);
    /* So that a program that starts every backend with its defaults goes on working. */
    bool is_unset =
        !*kvf_option_text(values, "endpoint_override") && !*kvf_option_text(values, "bucket");
    if (status && (!is_unset || status == KVF_ERR_NO_MEMORY)) {
        obj_close(store);
        return status;
    }
    if (status)
        snprintf(store->why_unusable, sizeof store->why_unusable, "%s", kvf_last_error());
    uint64_t threads = kvf_option_number(values, "num_threads");
    uint64_t nixl_part = kvf_option_number(values, "crtMinLimit");
    store->threads = threads ? (unsigned)threads : DEFAULT_THREADS;
    store->part_bytes = nixl_part ? min_u64(max_u64(nixl_part, MIN_PART_BYTES), MAX_PART_BYTES)
                                  : kvf_option_number(values, "part_size");
    store->signs_bodies = strcasecmp(kvf_option_text(values, "req_checksum"), "supported") == 0;
    store->escapes_keys = kvf_option_number(values, "escape_keys");
    snprintf(store->route_reason, sizeof store->route_reason, "S3 at %.100s",
             status ? "" : store->account.origin);
    if (!status)
        kvf_log(KVF_LOG_INFO, "OBJ keeps its objects in %s%s/, with credentials from %s",
                store->account.origin, store->account.path, store->account.renewal.source);
    if (kvf_option_number(values, "accelerated"))
        kvf_log(KVF_LOG_WARN, "OBJ has no accelerated engine, and speaks plain S3");
    *backend_out = store;
    return KVF_OK;
}

static void obj_describe(void *backend, struct kvf_storage_traits *traits)
{
    traits->threads = ((struct store *)backend)->threads;
    traits->batch_extents = 1024;
    traits->max_parts = MAX_PARTS;
    traits->max_object_bytes = MAX_OBJECT_BYTES;
    traits->max_gap_bytes = MAX_GAP_BYTES;
}

static kvf_status obj_file_open(void *backend, struct kvf_file *file)
{
    const struct store *store = backend;
    char key[MAX_KEY_BYTES + 1];
    file->max_threads = store->threads;
    file->batch_bytes = store->part_bytes;
    kvf_status status = store_check_usable(store);
    return status ? status : key_for_store(store, file->name, key);
}

static void obj_cleanup(void *backend, void *channel)
{
    uploads_sweep(backend, channel, false);
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_storage_ops storage = {
        .size = sizeof storage,
        .channel_bytes = sizeof(struct channel),
        .describe = obj_describe,
        .file_open = obj_file_open,
        .channel_close = channel_close,
        .run = objects_run,
        .commit = upload_commit,
        .cleanup = obj_cleanup,
        .query = objects_query,
    };
    static const struct kvf_backend_ops ops = {
        .size = sizeof ops,
        .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_OBJECT,
        .name = "OBJ",
        .summary = "Objects in an S3 store",
        .options = options,
        .probe = obj_probe,
        .open = obj_open,
        .close = obj_close,
        .storage = &storage,
    };
    return &ops;
}
