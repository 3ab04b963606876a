#include "support/testing.h"

#include "sys/clock.h"

#include <dirent.h>
#include <ftw.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

void give_up(const char *why, const char *file, int line)
{
    print_error("%s:%d: %s\n", file, line, why);
    _fail(file, line);
    abort();
}

void check_text(const char *text, const char *part, const char *file, int line)
{
    if (strstr(text, part))
        return;
    print_error("\"%s\" does not contain \"%s\"\n", text, part);
    give_up("wrong text", file, line);
}

void check_status(kvf_status got, kvf_status wanted, const char *naming, const char *file, int line)
{
    if (got != wanted) {
        print_error("%s (%s), not %s\n", kvf_status_name(got), got < 0 ? kvf_last_error() : "",
                    kvf_status_name(wanted));
        give_up("wrong status", file, line);
    }
    check_text(kvf_last_error(), naming, file, line);
}

uint64_t random_below(uint64_t *state, uint64_t bound)
{
    *state += 0x9E3779B97F4A7C15ULL;
    return mix_u64(*state) % bound;
}

void fill_random(void *memory, size_t length, uint64_t seed)
{
    for (size_t at = 0; at < length; at += sizeof(uint64_t)) {
        uint64_t word = mix_u64((seed << 40) + at + 1);
        if (length - at >= sizeof word)
            memcpy((char *)memory + at, &word, sizeof word);
        else
            memcpy((char *)memory + at, &word, length - at);
    }
}

size_t count_bytes(const void *memory, size_t length, int value)
{
    const unsigned char *bytes = memory;
    if (length && bytes[0] == value && memcmp(bytes, bytes + 1, length - 1) == 0)
        return length;
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += bytes[i] == value;
    return count;
}

void sleep_ms(long milliseconds)
{
    struct timespec time = to_timespec((uint64_t)milliseconds * MILLISECOND);
    nanosleep(&time, NULL);
}

/* False for the local datagram sockets and pairs with which UCX and libcurl only wake a thread. */
static bool is_socket_for_peers(int fd)
{
    struct sockaddr_storage ours = {0};
    struct sockaddr_storage theirs;
    socklen_t our_length = sizeof ours;
    socklen_t their_length = sizeof theirs;
    int type = 0;
    if (getsockname(fd, (struct sockaddr *)&ours, &our_length) ||
        getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}))
        return false;
    if (getpeername(fd, (struct sockaddr *)&theirs, &their_length))
        their_length = 0;
    bool has_name = max_u64(our_length, their_length) > sizeof(sa_family_t);
    return ours.ss_family != AF_UNIX || (type == SOCK_STREAM && has_name);
}

size_t count_sockets_of_child(void)
{
    pid_t child = fork();
    require(child >= 0);
    if (!child) {
        int sockets = 0;
        for (int fd = 0; fd < 4096; fd++)
            sockets += is_socket_for_peers(fd);
        _exit(sockets < 255 ? sockets : 255);
    }
    int ending = 0;
    require(waitpid(child, &ending, 0) == child && WIFEXITED(ending));
    return WEXITSTATUS(ending);
}

uint64_t read_number(const char *path)
{
    char text[32];
    FILE *file = fopen(path, "re");
    require(file);
    bool got = fgets(text, sizeof text, file);
    fclose(file);
    require(got);
    return strtoull(text, NULL, 10);
}

size_t count_files(const char *folder)
{
    DIR *listing = opendir(folder);
    require(listing);
    size_t count = 0;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind;
    return place->level ? remove(path) : 0;
}

void empty_folder(const char *folder)
{
    require(nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS) == 0);
}

int bind_loopback(int *port_out)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0);
    require(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    require(!bind(fd, (struct sockaddr *)&address, length));
    require(!getsockname(fd, (struct sockaddr *)&address, &length));
    *port_out = ntohs(address.sin_port);
    return fd;
}

int connect_loopback(int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
    return fd;
}

void keep_to_loopback(void)
{
    setenv("UCX_NET_DEVICES", "lo", 0);
    setenv("KVFERRY_TCP_INTERFACES", "lo", 1);
    setenv("KVFERRY_SPRAY_INTERFACES", "lo", 1);
    setenv("KVFERRY_UCX_OWN_TCP", "0", 0); /* so that UCX itself carries the frames */
}

kvf_agent *make_agent(const char *name, const struct kvf_agent_opts *opts, const char *backend,
                      const struct kvf_param *params)
{
    struct kvf_agent_opts bare = opts ? *opts : (struct kvf_agent_opts){0};
    bare.size = sizeof bare;
    bare.flags |= KVF_AGENT_NO_BACKENDS;
    size_t count = 0;
    while (params && params[count].name)
        count++;
    keep_to_loopback();
    kvf_agent *agent = NULL;
    expect_ok(kvf_agent_create(name, &bare, &agent));
    if (backend)
        expect_ok(kvf_agent_add_backend(agent, backend, params, count));
    return agent;
}

kvf_agent *make_threadless_tcp_agent(const char *name)
{
    return make_agent(name, &(struct kvf_agent_opts){.flags = KVF_AGENT_NO_THREADS}, "TCP", NULL);
}

void introduce(kvf_agent *newcomer, kvf_agent *to)
{
    void *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(newcomer, NULL, &blob, &length));
    expect_ok(kvf_peer_add(to, blob, length, NULL));
    kvf_free(blob);
}

void register_block(kvf_agent *agent, const void *address, size_t length)
{
    struct kvf_desc region = block_at(address, length);
    expect_ok(kvf_memory_register(agent, KVF_MEM_DRAM, &region, 1, NULL));
}

kvf_xfer *make_xfer(kvf_agent *agent, kvf_op op, struct kvf_desc local, const char *peer,
                    struct kvf_desc remote)
{
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(agent, op, KVF_MEM_DRAM, &local, peer, KVF_MEM_DRAM, &remote, 1, NULL,
                              &xfer));
    return xfer;
}

kvf_xfer *make_typed_xfer(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                          struct kvf_desc local, const char *peer, kvf_mem_type remote_type,
                          struct kvf_desc remote, size_t block)
{
    size_t count = local.length / block;
    struct kvf_desc *descs = calloc(2 * count, sizeof *descs);
    require(descs);
    for (size_t i = 0; i < count; i++) {
        descs[i] = (struct kvf_desc){local.address + i * block, block, 0};
        descs[count + i] = (struct kvf_desc){remote.address + i * block, block, 0};
    }
    kvf_xfer *xfer = NULL;
    struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
    expect_ok(kvf_xfer_create(agent, op, local_type, descs, peer, remote_type, descs + count, count,
                              &opts, &xfer));
    free(descs);
    return xfer;
}

kvf_xfer *make_split_xfer(kvf_agent *agent, kvf_op op, struct kvf_desc local, const char *peer,
                          struct kvf_desc remote, size_t block)
{
    return make_typed_xfer(agent, op, KVF_MEM_DRAM, local, peer, KVF_MEM_DRAM, remote, block);
}

void post_xfer(kvf_xfer *xfer)
{
    kvf_status status = kvf_xfer_post(xfer);
    expect_ok(status == KVF_IN_PROGRESS ? KVF_OK : status);
}

kvf_status run_xfer(kvf_xfer *xfer)
{
    kvf_status status = kvf_xfer_post(xfer);
    return status == KVF_IN_PROGRESS ? kvf_xfer_wait(xfer, TEST_TIMEOUT_MS) : status;
}

struct kvf_xfer_info describe_xfer(kvf_xfer *xfer)
{
    struct kvf_xfer_info info = {.size = sizeof info};
    expect_ok(kvf_xfer_describe(xfer, &info));
    /* So these are checked on every route that any test describes. */
    assert_int_equal(info.queued_ns + info.connecting_ns + info.wire_ns + info.peer_ns +
                         info.gpu_ns,
                     info.elapsed_ns);
    assert_true(!info.transfer_ns || info.transfer_ns == info.elapsed_ns);
    return info;
}

static int real_stderr = -1;

void capture_log(void)
{
    int file = memfd_create("log", MFD_CLOEXEC);
    real_stderr = dup(STDERR_FILENO);
    require(file >= 0 && real_stderr >= 0 && dup2(file, STDERR_FILENO) >= 0);
    close(file);
}

const char *captured_log(void)
{
    static char text[16384];
    ssize_t length = pread(STDERR_FILENO, text, sizeof text - 1, 0);
    require(dup2(real_stderr, STDERR_FILENO) >= 0 && length >= 0);
    close(real_stderr);
    text[length] = '\0';
    return text;
}
