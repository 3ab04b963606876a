/* What users write: the configuration file, backends' options, and the names of files. */
#include "fuzz.h"

#include "storage/storage.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define MAX_DESCRIPTORS 256 /* an option may ask for thousands of sockets */

static int file;
static char path[32];

void fuzz_prepare(void)
{
    file = memfd_create("settings", 0);
    require(file >= 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    require(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){MAX_DESCRIPTORS, MAX_DESCRIPTORS}));
}

/* No agent is made from it, since it could name a folder to write to. */
static bool reads_settings(struct tamperer *tamperer)
{
    struct writer text = tamper_with_text(
        tamperer, "\xEF\xBB\xBF# a remark\r\nexport KVFERRY_SAME_HOST = true\n"
                  "NIXL_ETCD_ENDPOINTS = [\"a\\u0041\\n\", 'b', # more\n c]\n"
                  "\"NIXL_TELEMETRY_PROMETHEUS_PORT\" = 9_400\nKVFERRY_GPU_SMS = 0x10\n"
                  "[table]\nkey = \"value\"\n");
    require(!ftruncate(file, 0) && pwrite(file, text.data, text.length, 0) == (ssize_t)text.length);
    free(text.data);
    char *value = NULL;
    setenv("NIXL_CONFIG_FILE", path, 1);
    bool succeeded = went_well(kvf_setting("NIXL_ETCD_ENDPOINTS", &value)) && value;
    unsetenv("NIXL_CONFIG_FILE");
    kvf_free(value);
    return succeeded;
}

static bool adds_backend(struct tamperer *tamperer, const char *backend,
                         const struct kvf_param genuine[4])
{
    struct kvf_param params[4];
    for (size_t i = 0; i < COUNT_OF(params); i++) {
        params[i].name = (char *)tamper_with_text(tamperer, genuine[i].name).data;
        params[i].value = (char *)tamper_with_text(tamperer, genuine[i].value).data;
    }
    kvf_agent *agent = make_agent("agent", NULL, NULL, 0);
    bool succeeded = went_well(kvf_agent_add_backend(agent, backend, params, COUNT_OF(params)));
    kvf_agent_destroy(agent);
    for (size_t i = 0; i < COUNT_OF(params); i++) {
        free((char *)params[i].name);
        free((char *)params[i].value);
    }
    return succeeded;
}

static bool parses_file_name(struct tamperer *tamperer)
{
    char *text = (char *)tamper_with_text(tamperer, "rw,create,direct:/a/path").data;
    char spare[24];
    struct kvf_file name;
    bool succeeded = went_well(file_name_parse(KVF_MEM_FILE, 3, text, spare, &name)) && name.name &&
                     strcmp(name.name, "/a/path") == 0;
    free(text);
    return succeeded;
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    static const struct kvf_param tcp[] = {{"interfaces", "lo, 127.0.0.1"},
                                           {"ip_version", "any"},
                                           {"streams", "2"},
                                           {"num_threads", "0"}};
    static const struct kvf_param spray[] = {
        {"cc", "eqds"}, {"paths", "1"}, {"in_python", "yes"}, {"wire", "udp"}};
    struct tamperer tamperer = tamperer_from(input);
    bool succeeded = reads_settings(&tamperer);
    succeeded &= parses_file_name(&tamperer);
    succeeded &= adds_backend(&tamperer, "TCP", tcp);
    return adds_backend(&tamperer, "SPRAY", spray) && succeeded;
}
