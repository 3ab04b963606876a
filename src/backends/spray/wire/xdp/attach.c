/* Attaches the XDP program to an interface, or shares the one that another agent has attached.
 *
 * Every agent holds the same BPF link, and the kernel detaches the program when the last descriptor
 * of that closes, however its process ends. libxdp's own dispatcher would stay after a crash. */
#include "backends/spray/wire/xdp/xdp.h"

#include "sys/fork.h"

#include <linux/if_link.h>

#define ATTEMPTS 100
#define RETRY_NS (10 * MILLISECOND)

static void close_descriptors(struct xdp_program *program)
{
    close_fd(&program->link_fd);
    close_fd(&program->ports_fd);
    close_fd(&program->sockets_fd);
}

static bool read_info(int fd, void *info, uint32_t size)
{
    return fd >= 0 && libxdp.bpf_obj_get_info_by_fd(fd, info, &size) == 0;
}

static bool create_link(struct xdp_program *program, int program_fd, bool is_generic)
{
    struct bpf_link_create_opts options;
    OPTIONS_INIT(options);
    options.flags = is_generic ? XDP_FLAGS_SKB_MODE : XDP_FLAGS_DRV_MODE;
    program->is_generic = is_generic;
    hold_forks();
    program->link_fd =
        uninherit(libxdp.bpf_link_create(program_fd, (int)program->ifindex, BPF_XDP, &options));
    release_forks();
    return program->link_fd >= 0;
}

static bool has_lost_a_race(void)
{
    return errno == EBUSY || errno == EEXIST;
}

static kvf_status attach_new(struct xdp_program *program, bool may_be_generic)
{
    int fd = xdp_program_load(program);
    if (fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot load the XDP program, which needs CAP_BPF, "
                                           "CAP_NET_ADMIN and Linux 5.9");
    bool is_attached = create_link(program, fd, false);
    if (!is_attached && !has_lost_a_race() && may_be_generic) {
        kvf_log(errno == EOPNOTSUPP ? KVF_LOG_INFO : KVF_LOG_WARN,
                "SPRAY uses generic XDP on %s, since its driver refuses the program: %s",
                program->name, errno_text(errno));
        is_attached = create_link(program, fd, true);
    }
    kvf_status status = KVF_OK;
    if (!is_attached && (has_lost_a_race() || may_be_generic))
        status = FAIL_ERRNO(has_lost_a_race() ? KVF_ERR_BUSY : KVF_ERR_BACKEND,
                            "cannot attach the XDP program, which needs Linux 5.9");
    else if (!is_attached)
        status = FAIL_ERRNO(KVF_ERR_UNSUPPORTED, "its driver refuses the XDP program");
    close_fd(&fd);
    return status;
}

/* Returns the descriptor of the link that holds the program, or -1. */
static int find_link(uint32_t program_id)
{
    int found = -1;
    hold_forks();
    for (uint32_t id = 0; found < 0 && !libxdp.bpf_link_get_next_id(id, &id);) {
        struct bpf_link_info info = {0};
        int fd = libxdp.bpf_link_get_fd_by_id(id);
        if (read_info(fd, &info, sizeof info) && info.prog_id == program_id)
            found = uninherit(fd);
        else
            close_fd(&fd);
    }
    release_forks();
    return found;
}

static kvf_status share(struct xdp_program *program, uint32_t program_id)
{
    uint32_t maps[2] = {0}; /* in the order in which the program uses them */
    struct bpf_prog_info info = {.nr_map_ids = COUNT_OF(maps), .map_ids = (uintptr_t)maps};
    int fd = libxdp.bpf_prog_get_fd_by_id(program_id);
    if (fd < 0 && errno == EPERM)
        return KVF_FAIL(KVF_ERR_BACKEND, "it has an XDP program already, and sharing another "
                                         "agent's needs CAP_SYS_ADMIN");
    bool is_known = read_info(fd, &info, sizeof info);
    close_fd(&fd);
    if (is_known && strcmp(info.name, PROGRAM_NAME) != 0)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "it has the XDP program '%s' already, and takes only one; remove that, or "
                        "choose another with the option interfaces",
                        info.name);
    program->link_fd = is_known ? find_link(program_id) : -1;
    if (program->link_fd >= 0) {
        program->ports_fd = libxdp.bpf_map_get_fd_by_id(maps[0]);
        program->sockets_fd = libxdp.bpf_map_get_fd_by_id(maps[1]);
    }
    if (program->ports_fd >= 0 && program->sockets_fd >= 0)
        return KVF_OK;
    return FAIL_ERRNO(KVF_ERR_BUSY, "cannot share the XDP program of another agent");
}

/* KVF_ERR_BUSY: another agent has just attached or detached the program. */
static kvf_status try_attaching(struct xdp_program *program, bool may_be_generic)
{
    uint32_t native = 0;
    uint32_t generic = 0;
    if (libxdp.bpf_xdp_query_id((int)program->ifindex, XDP_FLAGS_DRV_MODE, &native) ||
        libxdp.bpf_xdp_query_id((int)program->ifindex, XDP_FLAGS_SKB_MODE, &generic))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot ask for its XDP program");
    program->is_generic = generic != 0;
    return native || generic ? share(program, native ? native : generic)
                             : attach_new(program, may_be_generic);
}

kvf_status xdp_attach(struct xdp_program *program, bool may_be_generic)
{
    for (int attempt = 1; !program->users; attempt++) {
        program->link_fd = program->ports_fd = program->sockets_fd = -1;
        kvf_status status = try_attaching(program, may_be_generic);
        if (!status)
            break;
        close_descriptors(program);
        if (status != KVF_ERR_BUSY || attempt == ATTEMPTS)
            return status == KVF_ERR_BUSY ? KVF_ERR_BACKEND : status;
        poll_until(NULL, 0, clock_ns() + RETRY_NS);
    }
    program->users++;
    return KVF_OK;
}

void xdp_detach(struct xdp_program *program)
{
    if (!--program->users)
        close_descriptors(program);
}
