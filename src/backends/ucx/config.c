/* UCX's settings. From the strongest: device_list, the user's UCX_* variables, engine_config, and
 * our defaults. */
#include "backends/ucx/ucx.h"
#include "sys/pci.h"

#include <stdio.h>

#include <stdlib.h>
#include <ucs/sys/string.h>

#define TCP_SEGMENT "132K" /* a whole frame, so that it takes one system call */
#define UCX_TCP_SEGMENT (64 * KIB)

/* The names by which a TLS setting can mean a transport. */
#define TCP_NAMES "tcp,\\tcp,tcp:aux"
#define CUDA_IPC_NAMES "cuda,cuda_ipc,\\cuda_ipc"
#define ROCM_IPC_NAMES "rocm,rocm_ipc,\\rocm_ipc"
#define GPU_IPC_NAMES CUDA_IPC_NAMES "," ROCM_IPC_NAMES

/* These reach a peer's memory and check no key, so deregistering could not stop them. With cma, UCX
 * also leaks sockets on every attempt to connect to a dead peer. */
#define UNCHECKED_TRANSPORTS "cma,xpmem,cuda_ipc,rocm_ipc"

const struct kvf_option_spec ucx_options[] = {
    {"device_list", "", "text", "Network devices to use, with commas; overrides UCX_NET_DEVICES"},
    {"engine_config", "", "text", "KEY=VALUE,... of UCX settings, without the UCX_ prefix"},
    {"ucx_error_handling_mode", "peer", "peer|none", "With none, UCX does not report dead peers"},
    {"ucx_ep_close_force", "false", "boolean", "On closing, do not wait for the last messages"},
    {"direct_threshold", "16384", KVF_TUNING "0 to 9223372036854775807",
     "On RDMA lanes, blocks of this size and more go by put or get; 0 for none"},
    {"own_tcp", "true", "boolean",
     "With no, UCX opens its own TCP ports, which let anyone read and write the process"},
    {NULL, NULL, NULL, NULL},
};

/* Two of NIXL's defaults are left out. RC_FENCE matters only to those who fence, and we flush.
 * MAX_HCA_PER_GPU=auto registers on the nearest NICs alone, but UCX pairs each NIC with just one of
 * the peer's, which leaves some pairs of GPUs without a lane. With memory registered on all NICs,
 * UCX still picks the nearest for each transfer. */
static const struct default_setting {
    const char *name, *value;
    unsigned transports; /* whose setting it is, if not UCP's own */
    unsigned since_minor;
    bool efa_only;
} defaults[] = {
    {.name = "RNDV_THRESH", .value = "inf"},
    {.name = "MAX_RMA_RAILS", .value = "2"},
    /* UCX rates a NIC that the GPU reaches through the CPU at 17 GB/s. With its ratio of 4, one
       would be the second rail beside a near one of 400 Gbit/s, though it is another GPU's nearest.
     */
    {.name = "MULTI_LANE_MAX_RATIO", .value = "2"},
    /* UCX learns of GPU allocations for this cache through a module that needs one version of
       libcudart, and takes what the cache lacks for host memory. The setting is the process's. */
    {.name = "MEMTYPE_CACHE", .value = "n"},
    {"IB_PCI_RELAXED_ORDERING", "try", .transports = 1U << TRANSPORT_RDMA},
    /* A get that short would pass through the host, and have UCX call CUDA on our threads. */
    {"IB_TX_INLINE_RESP", "0", .transports = 1U << TRANSPORT_RDMA},
    {"PROTO_EMULATION_ENABLE", "n", .since_minor = 21},
    /* A blocking connect to a silent peer would block the worker. */
    {"TCP_CONN_NB", "y", .transports = 1U << TRANSPORT_TCP},
    /* With "y", choosing a protocol opens /proc/net/route. If descriptors are short just then, UCX
       remembers that no protocol fits, and the worker can never send again. */
    {"TCP_PREFER_DEFAULT", "n", .transports = 1U << TRANSPORT_TCP},
    /* Soft-RoCE takes UCX's 7 to mean for ever, and a full send queue cannot be cancelled. */
    {"RC_RETRY_COUNT", "6", .transports = 1U << TRANSPORT_RC},
    /* Hosts with EFA have up to 32 NICs. */
    {"ADDRESS_VERSION", "v2", .efa_only = true},
    {"MAX_COMPONENT_MDS", "32", .efa_only = true},
#if !KVFERRY_ENABLE_RCACHE
    {.name = "RCACHE_ENABLE", .value = "n"},
    {"GDR_COPY_RCACHE", "n", .transports = 1U << TRANSPORT_GDR_COPY},
    {"ROCM_COPY_RCACHE", "n", .transports = 1U << TRANSPORT_ROCM_COPY},
#endif
};

/* engine_config, cut into names and values. */
struct settings {
    char *text;
    size_t count;
    struct kvf_param entries[64];
};

/* A value may hold commas itself, as in TLS=tcp,self: an entry ends where the next KEY= begins. */
static char *cut_value(char *value)
{
    char *end = value + strcspn(value, "=");
    while (*end && end > value && *end != ',')
        end--;
    if (*end != ',')
        end = value + strlen(value);
    char *rest = *end ? end + 1 : end;
    while (end > value && strchr(", ", end[-1]))
        end--;
    *end = '\0';
    return rest;
}

static kvf_status parse_settings(struct settings *settings)
{
    for (char *rest = settings->text; *(rest += strspn(rest, ", "));) {
        size_t name_length = strcspn(rest, "=, ");
        char *equals = rest + name_length + strspn(rest + name_length, " ");
        if (!name_length || *equals != '=')
            return KVF_FAIL(KVF_ERR_BACKEND, "engine_config needs KEY=VALUE where it has '%s'",
                            rest);
        if (settings->count == COUNT_OF(settings->entries))
            return KVF_FAIL(KVF_ERR_LIMIT, "engine_config has over %zu entries", settings->count);
        char *value = equals + 1 + strspn(equals + 1, " ");
        rest[name_length] = '\0';
        settings->entries[settings->count++] = (struct kvf_param){rest, value};
        rest = cut_value(value);
    }
    return KVF_OK;
}

static const char *from_environment(const char *name)
{
    char variable[128];
    snprintf(variable, sizeof variable, "UCX_%s", name);
    return getenv(variable);
}

static const char *user_setting(const struct settings *settings, const char *name)
{
    const char *value = from_environment(name);
    for (size_t i = settings->count; !value && i--;) {
        if (strcmp(settings->entries[i].name, name) == 0)
            value = settings->entries[i].value;
    }
    return value;
}

/* Returns a setting as UCX has read it, perhaps from ucx.conf, or NULL without memory. The caller
 * frees it. */
static char *effective_setting(const struct settings *settings, const ucp_config_t *config,
                               const char *name)
{
    const char *given = user_setting(settings, name);
    if (given)
        return strdup(given);
    char *text = NULL;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    if (stream) {
        fputc('\n', stream);
        ucp_config_print(config, stream, "", UCS_CONFIG_PRINT_CONFIG);
    }
    char *value = NULL;
    if (stream && fclose(stream) == 0 && text) {
        char start[64];
        snprintf(start, sizeof start, "\nUCX_%s=", name);
        const char *line = strstr(text, start);
        line = line ? line + strlen(start) : "";
        value = strndup(line, strcspn(line, "\n"));
    }
    free(text);
    return value;
}

static bool applies(const struct default_setting *setting, unsigned absent)
{
    return !(setting->transports & absent) && ucx_is_at_least(setting->since_minor) &&
           (!setting->efa_only || host_has_efa());
}

static kvf_status apply_settings(const struct settings *settings, unsigned absent,
                                 ucp_config_t *config)
{
    /* UCX refuses a default that belongs to a module which is not installed. */
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        if (user_setting(settings, defaults[i].name) || !applies(&defaults[i], absent))
            continue;
        ucs_status_t result = ucp_config_modify(config, defaults[i].name, defaults[i].value);
        kvf_log(KVF_LOG_DEBUG, "UCX setting %s=%s: %s", defaults[i].name, defaults[i].value,
                ucs_status_string(result));
    }
    for (const struct kvf_param *one = settings->entries; one < settings->entries + settings->count;
         one++) {
        if (!from_environment(one->name) && ucp_config_modify(config, one->name, one->value))
            return KVF_FAIL(KVF_ERR_BACKEND, "UCX refuses %s=%s in engine_config", one->name,
                            one->value);
    }
    return KVF_OK;
}

/* UCX wants the two sizes to agree, so ours apply only where the user has set neither. */
static kvf_status size_tcp_segments(const struct settings *settings, unsigned absent,
                                    struct ucx_backend *backend, ucp_config_t *config)
{
    const char *receive = user_setting(settings, "TCP_RX_SEG_SIZE");
    if (!(absent & (1U << TRANSPORT_TCP)) && !receive &&
        !user_setting(settings, "TCP_TX_SEG_SIZE") &&
        ucp_config_modify(config, "TCP_RX_SEG_SIZE", TCP_SEGMENT) == UCS_OK &&
        ucp_config_modify(config, "TCP_TX_SEG_SIZE", TCP_SEGMENT) == UCS_OK)
        receive = TCP_SEGMENT;
    size_t bytes = UCX_TCP_SEGMENT;
    if (receive && ucs_str_to_memunits(receive, &bytes) != UCS_OK)
        return KVF_FAIL(KVF_ERR_BACKEND, "UCX's TCP_RX_SEG_SIZE is '%s', which is no size",
                        receive);
    backend->tcp_segment = bytes;
    return KVF_OK;
}

static kvf_status choose_tcp_ports(const struct settings *settings, struct ucx_backend *backend,
                                   ucp_config_t *config)
{
    char *advertised = NULL;
    kvf_status status = kvf_setting("KVFERRY_ADVERTISE_ADDRESS", &advertised);
    if (advertised && *advertised)
        status = KVF_FAIL(KVF_ERR_INVALID, "UCX's own TCP cannot advertise another address; unset "
                                           "KVFERRY_ADVERTISE_ADDRESS, or leave own_tcp on");
    kvf_free(advertised);
    const char *own = user_setting(settings, "TCP_PORT_RANGE");
    if (own && *own) {
        backend->range_setting = "UCX_TCP_PORT_RANGE";
        char *end;
        backend->first_port = backend->last_port = (uint16_t)strtoul(own, &end, 10);
        if (*end == '-')
            backend->last_port = (uint16_t)strtoul(end + 1, NULL, 10);
        return status;
    }
    uint16_t first = 0;
    uint16_t last = 0;
    if (!status)
        status = kvf_setting_port_range(&first, &last);
    if (!first)
        return status;
    backend->range_setting = "KVFERRY_PORT_RANGE";
    backend->first_port = first;
    backend->last_port = last;
    char range[16];
    snprintf(range, sizeof range, "%u-%u", first, last);
    ucs_status_t result = ucp_config_modify(config, "TCP_PORT_RANGE", range);
    return result ? FAIL_UCX(result, "use KVFERRY_PORT_RANGE") : KVF_OK;
}

/* Converts device_list to the syntax of UCX_NET_DEVICES. The caller frees the text. */
static kvf_status read_device_list(const char *list, char **text_out)
{
    struct writer devices = {0};
    for (struct word name; next_word(&list, ',', &name) && !word_is(name, "all");) {
        const char *port = memchr(name.text, ':', (size_t)name.length);
        enum device_kind kind = ucx_device_kind(name);
        if (kind == DEVICE_ABSENT) {
            free(devices.data);
            return KVF_FAIL(KVF_ERR_BACKEND, "device_list names '%.*s', which this host lacks",
                            name.length, name.text);
        }
        write_raw(&devices, ",", devices.length ? 1 : 0);
        write_raw(&devices, name.text, (size_t)name.length);
        write_raw(&devices, ":1", kind == DEVICE_NIC && !port ? 2 : 0);
    }
    return writer_take_text(&devices, text_out);
}

static kvf_status read_network_settings(const kvf_options *options, const struct settings *settings,
                                        const ucp_config_t *config, struct ucx_backend *backend)
{
    kvf_status status =
        read_device_list(kvf_option_text(options, "device_list"), &backend->devices);
    if (status)
        return status;
    backend->devices_setting = "device_list";
    if (!*backend->devices) {
        free(backend->devices);
        backend->devices = effective_setting(settings, config, "NET_DEVICES");
        backend->devices_setting = "UCX_NET_DEVICES";
    }
    const char *range = user_setting(settings, "TCP_PORT_RANGE");
    backend->tcp_port_range = strdup(range ? range : "");
    return backend->devices && backend->tcp_port_range ? KVF_OK : FAIL_NO_MEMORY("UCX's settings");
}

static kvf_status choose_devices(const kvf_options *options, const char *tcp_devices,
                                 const struct ucx_backend *backend, ucp_config_t *config)
{
    const char *list = *kvf_option_text(options, "device_list") ? backend->devices : "";
    list = tcp_devices && *tcp_devices ? tcp_devices : list;
    list = backend->gpu_devices ? backend->gpu_devices : list;
    ucs_status_t result = *list ? ucp_config_modify(config, "NET_DEVICES", list) : UCS_OK;
    /* Without its TCP, UCX would warn that the interfaces which the user named are missing. */
    if (!result && !tcp_devices &&
        ucx_count_devices(backend->devices + (*backend->devices == '^')).interfaces)
        result = ucp_config_modify(config, "WARN_INVALID_CONFIG", "n");
    return result ? FAIL_UCX(result, "use that list of devices") : KVF_OK;
}

/* Whether a TLS setting allows the transport that has these names. */
static bool allows(const char *transports, const char *names)
{
    if (!transports || !*transports)
        return true;
    bool excluding = *transports == '^';
    bool named = false;
    transports += excluding;
    for (struct word name; next_word(&transports, ',', &name);)
        named |= word_is(name, "all") || names_include(names, name);
    return named != excluding;
}

/* A list of what to allow may name either maker's IPC, since the library has one route for both. */
static bool allows_gpu_ipc(const char *transports, const char *names)
{
    return allows(transports, transports && *transports == '^' ? names : GPU_IPC_NAMES);
}

/* POSIX handles of GPU memory travel only beside shared memory, so asking for IPC allows that. */
static bool allows_shared_memory(const char *transports)
{
    return allows(transports, "sm,shm,mm,posix") || allows(transports, "sm,shm,mm,sysv") ||
           (*transports != '^' && allows(transports, "xpmem,cma,knem," GPU_IPC_NAMES));
}

/* What replaces a name in a list of transports to allow, or NULL. UCX does not start without a
 * transport, so those that are left out become `self`, which reaches nothing. */
static const char *replacement_for(struct word name, bool with_tcp)
{
    if (*name.text == '\\')
        name = (struct word){name.text + 1, name.length - 1};
    if (names_include("sm,shm,mm", name))
        return "posix,sysv";
    if (word_is(name, "cuda"))
        return "cuda_copy,self";
    if (word_is(name, "rocm"))
        return "rocm_copy,self";
    bool is_left_out =
        names_include(UNCHECKED_TRANSPORTS, name) || (!with_tcp && names_include(TCP_NAMES, name));
    return is_left_out ? "self" : NULL;
}

static void add_names(struct writer *list, const char *names)
{
    for (struct word name; next_word(&names, ',', &name);)
        ucx_add_name(list, name);
}

static kvf_status choose_transports(const char *transports, bool with_tcp, ucp_config_t *config)
{
    bool excluding = *transports == '^';
    struct writer list = {0};
    if (excluding || !*transports || names_include(transports, (struct word){"all", 3})) {
        add_names(&list, with_tcp ? "^" UNCHECKED_TRANSPORTS : "^" UNCHECKED_TRANSPORTS ",tcp");
        add_names(&list, excluding ? transports + 1 : "");
    } else {
        for (struct word name; next_word(&transports, ',', &name);) {
            const char *replacement = replacement_for(name, with_tcp);
            if (replacement)
                add_names(&list, replacement);
            else
                ucx_add_name(&list, name);
        }
    }
    char *text;
    kvf_status status = writer_take_text(&list, &text);
    if (status)
        return status;
    ucs_status_t result = ucp_config_modify(config, "TLS", text);
    free(text);
    return result ? FAIL_UCX(result, "use that list of transports") : KVF_OK;
}

#define EXCLUDED(what)                                                                             \
    (from_environment("TLS") ? "UCX_TLS excludes " what : "engine_config excludes " what)

/* The library's own routes obey what the user says of UCX's transports for the same job. */
static void read_vetoes(const char *transports, struct ucx_backend *backend)
{
    if (!allows_shared_memory(transports))
        backend->same_host_disabled_reason = EXCLUDED("shared memory");
    if (!allows_gpu_ipc(transports, CUDA_IPC_NAMES))
        backend->cuda_ipc_disabled_reason = EXCLUDED("cuda_ipc");
    if (!allows_gpu_ipc(transports, ROCM_IPC_NAMES))
        backend->rocm_ipc_disabled_reason = EXCLUDED("rocm_ipc");
}

kvf_status ucx_configure(const kvf_options *options, unsigned absent, const char *tcp_devices,
                         struct ucx_backend *backend, ucp_config_t *config)
{
    backend->wants_ucx_tcp = !kvf_option_number(options, "own_tcp");
    backend->reports_peers =
        strcmp(kvf_option_text(options, "ucx_error_handling_mode"), "peer") == 0;
    backend->force_close = kvf_option_number(options, "ucx_ep_close_force");
    backend->direct_threshold = kvf_option_number(options, "direct_threshold");

    struct settings settings = {.text = strdup(kvf_option_text(options, "engine_config"))};
    kvf_status status = settings.text ? parse_settings(&settings) : FAIL_NO_MEMORY("engine_config");
    if (!status)
        status = kvf_setting_number("NIXL_UCX_WARNING_TIMEOUT", &backend->slow_registration_ms);
    if (!status)
        status = apply_settings(&settings, absent, config);
    if (!status && !backend->devices)
        status = read_network_settings(options, &settings, config, backend);
    char *transports = status ? NULL : effective_setting(&settings, config, "TLS");
    if (!status)
        status = transports ? choose_transports(transports, tcp_devices, config)
                            : FAIL_NO_MEMORY("UCX's settings");
    if (!status)
        status = size_tcp_segments(&settings, absent, backend, config);
    if (!status && tcp_devices)
        status = choose_tcp_ports(&settings, backend, config);
    if (!status)
        status = choose_devices(options, tcp_devices, backend, config);
    if (!status)
        read_vetoes(user_setting(&settings, "TLS"), backend);
    backend->allows_tcp = allows(transports, TCP_NAMES);
    free(transports);
    free(settings.text);
    return status;
}
