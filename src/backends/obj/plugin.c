/* The OBJ backend's options and life. */
#include "backends/obj/obj.h"

#include <sodium.h>
#include <stdlib.h>

#define DEFAULT_THREADS 32
#define SMALLEST_PART (5 * MIB)
#define LARGEST_PART (5120 * MIB)
#define LONGEST_OBJECT (5 * MIB * MIB)
/* Reading through this much costs less than another request. */
#define LONGEST_GAP (256 * KIB)
#define NO_EFFECT "NIXL's. Accepted, with no effect"

static const struct kvf_option_spec options[] = {
    {"bucket", "", "text", "Else AWS_DEFAULT_BUCKET"},
    {"endpoint_override", "", "text", "[scheme://]host[:port]; else AWS_ENDPOINT_URL. No default"},
    {"scheme", "https", "http|https", "For an endpoint that names none"},
    {"region", "", "text", "Else AWS_REGION, the profile's, or us-east-1"},
    {"access_key", "", "text", "Else AWS_ACCESS_KEY_ID, or the profile's"},
    {"secret_key", "", "text", "Goes with access_key"},
    {"session_token", "", "text", "Goes with access_key, for temporary credentials"},
    {"use_virtual_addressing", "", "text",
     "true puts the bucket in the host's name; else the profile's addressing_style, or false"},
    {"ca_bundle", "", "text", "Certificates to trust; else AWS_CA_BUNDLE, or the system's"},
    {"req_checksum", "required", "required|supported",
     "With supported, each upload carries its SHA-256, which the server checks"},
    {"num_threads", "0", "0 to 256", "Requests to the server at once; 0 means 32"},
    {"part_size", "8388608", "5242880 to 5368709120",
     "Bytes in an upload's part or a read's range"},
    {"max_attempts", "", "text", "Tries of each request, 1 to 20; else AWS_MAX_ATTEMPTS, or 5"},
    {"escape_keys", "true", "boolean", "Put % before the parts of a key that are empty, . or .."},
    {"crtMinLimit", "0", "0 to 18446744073709551615", "NIXL's. If not 0, it sets part_size"},
    {"resp_checksum", "required", "required|supported", NO_EFFECT},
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
    struct channel *channel = NULL;
    if (!list_is_empty(&store->abandoned) && channel_new(store, &channel) == KVF_OK)
        list_append(&store->spare_channels, &channel->node);
    uploads_sweep(store, channel, true);
    for (struct list *node; (node = list_pop(&store->spare_channels));)
        channel_free(CONTAINER_OF(node, struct channel, node));
    account_free(&store->account);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static bool libraries_started;

static void start_libraries(void)
{
    libraries_started = sodium_init() >= 0 && curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
}

static kvf_status obj_open(const kvf_options *values, void **backend_out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_libraries);
    if (!libraries_started)
        return KVF_FAIL(KVF_ERR_BACKEND, "libsodium or libcurl cannot start");
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a backend");
    pthread_mutex_init(&store->lock, NULL);
    list_init(&store->spare_channels);
    list_init(&store->abandoned);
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
    store->part_bytes = nixl_part ? min_u64(max_u64(nixl_part, SMALLEST_PART), LARGEST_PART)
                                  : kvf_option_number(values, "part_size");
    store->signs_bodies = strcmp(kvf_option_text(values, "req_checksum"), "supported") == 0;
    store->escapes_keys = kvf_option_number(values, "escape_keys");
    snprintf(store->how, sizeof store->how, "S3 at %.100s", status ? "" : store->account.origin);
    if (kvf_option_number(values, "accelerated"))
        kvf_log(KVF_LOG_WARN, "OBJ has no accelerated engine, and speaks plain S3");
    *backend_out = store;
    return KVF_OK;
}

static void obj_describe(void *backend, struct storage_traits *traits)
{
    *traits = (struct storage_traits){.threads = ((struct store *)backend)->threads,
                                      .batch_extents = 1024,
                                      .longest_gap = LONGEST_GAP,
                                      .most_parts = MOST_PARTS,
                                      .longest_object = LONGEST_OBJECT};
}

static kvf_status obj_file_open(void *backend, const struct file_name *name,
                                struct stored_file **file_out)
{
    const struct store *store = backend;
    char key[MOST_KEY_BYTES + 1];
    kvf_status status = store_check_usable(store);
    if (!status)
        status = key_for_store(store, name->text, key);
    if (status)
        return status;
    size_t key_bytes = strlen(key) + 1;
    struct stored_object *object = malloc(sizeof *object + key_bytes);
    if (!object)
        return FAIL_NO_MEMORY("an object");
    object->stored =
        (struct stored_file){.width = store->threads, .batch_bytes = store->part_bytes};
    memcpy(object->key, key, key_bytes);
    *file_out = &object->stored;
    return KVF_OK;
}

static void obj_file_close(void *backend, struct stored_file *file)
{
    (void)backend;
    free(CONTAINER_OF(file, struct stored_object, stored));
}

static kvf_status obj_channel_open(void *backend, void **channel_out)
{
    struct channel *channel;
    kvf_status status = channel_new(backend, &channel);
    if (!status)
        *channel_out = channel;
    return status;
}

static void obj_channel_close(void *channel)
{
    channel_free(channel);
}

static void obj_tidy(void *state)
{
    struct channel *channel = state;
    uploads_sweep(channel->store, channel, false);
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_storage_ops storage = {
        .version = STORAGE_DRIVER_VERSION,
        .describe = obj_describe,
        .file_open = obj_file_open,
        .file_close = obj_file_close,
        .channel_open = obj_channel_open,
        .channel_close = obj_channel_close,
        .run = objects_run,
        .seal = upload_seal,
        .tidy = obj_tidy,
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
