/* Every setting that is not a backend's option. */
#include "base/settings.h"

#define TELEMETRY "NIXL_TELEMETRY_"

static const struct kvf_option_spec also_in_file[] = {
    {"AWS_DEFAULT_BUCKET", "", "text", "OBJ's bucket"},
    {"AWS_ENDPOINT_OVERRIDE", "", "text", "OBJ's server"},
    {"KVFERRY_CPUS", "0", "0 to 65535", "CPUs to plan threads for; 0: those of the process"},
    {"KVFERRY_CUDA_IPC", "yes", "boolean", "Map peers' GPU memory, on one host or over NVLink"},
    {"KVFERRY_ETCD_LEASE_S", "30", "2 to 86400", "How long a crashed agent's keys last"},
    {"KVFERRY_FILE_MODE", "0600", "mode", "The mode of new cache, ring and trace files"},
    {"KVFERRY_GPU_PACK_MIB", "64", "0 to 128",
     "Buffers on each GPU that pack small blocks for RDMA"},
    {"KVFERRY_GPU_SMS", "0", "0 to 65535", "SMs that a copy kernel may take; 0: 16"},
    {"KVFERRY_INBOX_MIB", "1024", "1 to 4294967295", "Room for unreceived notifications"},
    {"KVFERRY_LISTEN_ADDRESS", "", "text", "The metadata listener's addresses"},
    {"KVFERRY_MAX_CONNECTIONS", "16384", "1 to 4294967295", "Connections that an agent accepts"},
    {"KVFERRY_NUMA", "yes", "boolean", "Keep threads on the node of their NICs and memory"},
    {"KVFERRY_SAME_HOST", "yes", "boolean", "Use shared memory between processes on one host"},
    {"KVFERRY_SECRET", "", "text", "What peers must prove that they know"},
    {"KVFERRY_STALL_TIMEOUT_MS", "30000", "0 to 9223372036854", "Limit on no progress; 0: none"},
    {"KVFERRY_TRACE_FILE", "", "text", "Where a timeline of requests is written, for Perfetto"},
    {"KVFERRY_TRACE_MIB", "256", "1 to 1048576", "The size at which the timeline stops"},
    {"NIXL_ETCD_ENDPOINTS", "", "text", "The members of the etcd cluster"},
    {"NIXL_ETCD_NAMESPACE", DEFAULT_ETCD_NAMESPACE, "text", "The start of every key in etcd"},
    {"NIXL_TCPSTORE_ENDPOINT", "", "text", "The TCPStore's host and port"},
    {"NIXL_TCPSTORE_OP_TIMEOUT_MS", "5000", KVF_TUNING "1 to 86400000",
     "Timeout of one TCPStore request"},
    {"NIXL_TCPSTORE_TIMEOUT_MS", "30000", KVF_TUNING "0 to 86400000",
     "How long a fetch or send retries"},
    {TELEMETRY "BUFFER_SIZE", "4096", KVF_TUNING "0 to 67108864",
     "Slots in the ring file; a power of two"},
    {TELEMETRY "DIR", "", "text", "Where the ring file is written"},
    {TELEMETRY "ENABLE", "", "boolean", "Run the exporter, whatever the agent asks for"},
    {TELEMETRY "ENABLED_METRICS", "", "text", "Globs over the events' names"},
    {TELEMETRY "EXPORTER", "", "text", "BUFFER, prometheus, prometheus_mp or NOP"},
    {TELEMETRY "HISTOGRAM_BUCKETS_US", "", "text", "The histograms' rising bounds"},
    {TELEMETRY "MP_STALE_TTL", "30", KVF_TUNING "0 to 4294967295",
     "Seconds for which a dead agent is shown"},
    {TELEMETRY "MULTIPROC_DIR", "", "text", "The directory that prometheus_mp's ranks share"},
    {TELEMETRY "PROMETHEUS_LOCAL", "no", "boolean", "Serve metrics on 127.0.0.1 alone"},
    {TELEMETRY "PROMETHEUS_PORT", "9090", "0 to 65535", "Where metrics are served"},
    {TELEMETRY "RANK_ENV", DEFAULT_RANK_VARIABLE, "text", "The variable for the local_rank label"},
    {TELEMETRY "RUN_INTERVAL", "", KVF_TUNING "0 to 18446744073709551615", "No effect"},
    {"NIXL_UCX_WARNING_TIMEOUT", "5000", KVF_TUNING "0 to 4294967295",
     "Warn of a slower registration, in ms"},
    {NULL, NULL, NULL, NULL},
};

static const struct kvf_option_spec environment_only[] = {
    {"KVFERRY_LOG_LEVEL", "WARN", "text", "ERROR, WARN, INFO or DEBUG"},
    {"KVFERRY_PLUGIN_DIR", "", "text", "Directories to search for plugins first"},
    {"KVFERRY_PROMETHEUS_INTERFACES", "", "text", "Where metrics are served besides loopback"},
    {"KVFERRY_REPLACE_NIXL", "no", "boolean", "Make Python's `import nixl` load kvferry"},
    {"KVFERRY_UCX", "", "text", "Which UCX to load"},
    {"NIXL_CONFIG_FILE", "", "text", "The configuration file"},
    {"NIXL_DEBUG_LOGGING", "", "text", "Report errors in writing the Python log"},
    {"NIXL_LOG_LEVEL", "WARN", "text", "The log level, unless KVFERRY_LOG_LEVEL is set"},
    {"UCCL_P2P_DISABLE_IPC", "no", "boolean", "Keep SPRAY from mapping GPU memory"},
    {"UCCL_RCMODE", "no", "boolean", "Make rc the default of SPRAY's wire"},
    {NULL, NULL, NULL, NULL},
};

const struct option_tables setting_tables = {also_in_file, environment_only};
const size_t file_setting_count = sizeof also_in_file / sizeof *also_in_file - 1;
