#include "fault_injector.h"

#include "support/testing.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <netdb.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#define UCX_NO_MEMORY (-4)

/* What the call returns, the errno that it leaves, and what an error should say. */
#define ALLOCATION 0, ENOMEM, "memory"
#define NEW_DESCRIPTOR -1, EMFILE, "ulimit -n"
#define SYSTEM_CALL -1, ENOBUFS, "No buffer space"
#define UCX_CALL UCX_NO_MEMORY, 0, "memory"

#define CALLS(X)                                                                                   \
    X(aligned_alloc, ALLOCATION)                                                                   \
    X(calloc, ALLOCATION)                                                                          \
    X(malloc, ALLOCATION)                                                                          \
    X(newlocale, ALLOCATION)                                                                       \
    X(open_memstream, ALLOCATION)                                                                  \
    X(realloc, ALLOCATION)                                                                         \
    X(reallocarray, ALLOCATION)                                                                    \
    X(strdup, ALLOCATION)                                                                          \
    X(strndup, ALLOCATION)                                                                         \
    X(curl_easy_init, ALLOCATION)                                                                  \
    X(curl_multi_init, ALLOCATION)                                                                 \
    X(curl_slist_append, ALLOCATION)                                                               \
    X(json_dumps, ALLOCATION)                                                                      \
    X(vasprintf, -1, ENOMEM, "memory")                                                             \
    X(asprintf, -1, ENOMEM, "memory")                                                              \
    X(mmap64, -1, ENOMEM, "memory")                                                                \
    X(getaddrinfo, EAI_MEMORY, 0, "memory")                                                        \
    X(pthread_create, EAGAIN, 0, "thread")                                                         \
    X(io_uring_queue_init, -EPERM, 0, "io_uring")                                                  \
    X(posix_fallocate64, ENOSPC, 0, "No space")                                                    \
    X(accept4, NEW_DESCRIPTOR)                                                                     \
    X(epoll_create1, NEW_DESCRIPTOR)                                                               \
    X(eventfd, NEW_DESCRIPTOR)                                                                     \
    X(getifaddrs, NEW_DESCRIPTOR)                                                                  \
    X(memfd_create, NEW_DESCRIPTOR)                                                                \
    X(open64, NEW_DESCRIPTOR)                                                                      \
    X(openat64, NEW_DESCRIPTOR)                                                                    \
    X(socket, NEW_DESCRIPTOR)                                                                      \
    X(timerfd_create, NEW_DESCRIPTOR)                                                              \
    X(bind, SYSTEM_CALL)                                                                           \
    X(connect, SYSTEM_CALL)                                                                        \
    X(epoll_ctl, SYSTEM_CALL)                                                                      \
    X(fcntl64, SYSTEM_CALL)                                                                        \
    X(flock, SYSTEM_CALL)                                                                          \
    X(fstat64, SYSTEM_CALL)                                                                        \
    X(fstatfs64, SYSTEM_CALL)                                                                      \
    X(ftruncate64, SYSTEM_CALL)                                                                    \
    X(getrandom, SYSTEM_CALL)                                                                      \
    X(getsockname, SYSTEM_CALL)                                                                    \
    X(getsockopt, SYSTEM_CALL)                                                                     \
    X(listen, SYSTEM_CALL)                                                                         \
    X(madvise, SYSTEM_CALL)                                                                        \
    X(read, SYSTEM_CALL)                                                                           \
    X(recvmsg, SYSTEM_CALL)                                                                        \
    X(renameat, SYSTEM_CALL)                                                                       \
    X(send, SYSTEM_CALL)                                                                           \
    X(sendmsg, SYSTEM_CALL)                                                                        \
    X(setsockopt, SYSTEM_CALL)                                                                     \
    X(stat64, SYSTEM_CALL)                                                                         \
    X(statx, SYSTEM_CALL)                                                                          \
    X(ucp_am_send_nbx, UCX_CALL)                                                                   \
    X(ucp_config_read, UCX_CALL)                                                                   \
    X(ucp_ep_create, UCX_CALL)                                                                     \
    X(ucp_ep_query, UCX_CALL)                                                                      \
    X(ucp_init_version, UCX_CALL)                                                                  \
    X(ucp_mem_map, UCX_CALL)                                                                       \
    X(ucp_rkey_pack, UCX_CALL)                                                                     \
    X(ucp_worker_create, UCX_CALL)                                                                 \
    X(ucp_worker_get_efd, UCX_CALL)                                                                \
    X(ucp_worker_query, UCX_CALL)                                                                  \
    X(ucp_worker_set_am_recv_handler, UCX_CALL)

/* Linux passes integers and pointers alike, so one signature serves all of these calls. */
typedef intptr_t word;
#define PARAMETERS                                                                                 \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k,        \
        word l, word m, word n, word o, word p
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p

struct call {
    struct fault fault;
    word failure;
    int error;
    word (*genuine)(word, ...);
    word (*replacement)(PARAMETERS);
};

static atomic_size_t calls_left;
static const struct fault *_Atomic result;

static bool is_due(void)
{
    size_t left = calls_left;
    while (left && !atomic_compare_exchange_weak(&calls_left, &left, left - 1)) {
    }
    return left == 1;
}

static word make_call(const struct call *call, PARAMETERS)
{
    bool cannot_fail = strcmp(call->fault.call, "epoll_ctl") == 0 && (int)b == EPOLL_CTL_DEL;
    if (cannot_fail || !is_due())
        return call->genuine(ARGUMENTS);
    result = &call->fault;
    errno = call->error;
    return call->failure;
}

#define DEFINE_CALL(name, failure, error, cause)                                                   \
    static word fail_##name(PARAMETERS);                                                           \
    static struct call call_##name = {{#name, cause}, failure, error, NULL, fail_##name};          \
    static word fail_##name(PARAMETERS)                                                            \
    {                                                                                              \
        return make_call(&call_##name, ARGUMENTS);                                                 \
    }
#define DEFINE(...) DEFINE_CALL(__VA_ARGS__)
#define ADDRESS_OF(name, ...) &call_##name,
CALLS(DEFINE)
static struct call *const calls[] = {CALLS(ADDRESS_OF)};

static void redirect(void *library, const char *name, void *slot)
{
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        if (strcmp(calls[i]->fault.call, name) != 0)
            continue;
        void *genuine = dlsym(RTLD_DEFAULT, name);
        genuine = genuine ? genuine : dlsym(library, name);
        uintptr_t page = (uintptr_t)slot & -(uintptr_t)getpagesize();
        require(genuine && !mprotect((void *)page, 1, PROT_READ | PROT_WRITE));
        memcpy(&calls[i]->genuine, &genuine, sizeof genuine);
        memcpy(slot, &calls[i]->replacement, sizeof calls[i]->replacement);
    }
}

static uintptr_t dynamic_entry(const struct link_map *map, Elf64_Sxword tag)
{
    const Elf64_Dyn *entry = map->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_un.d_ptr;
}

static void redirect_table(void *library, const struct link_map *map, Elf64_Sxword table_tag,
                           Elf64_Sxword size_tag)
{
    const Elf64_Sym *symbols = (const void *)dynamic_entry(map, DT_SYMTAB);
    const char *names = (const void *)dynamic_entry(map, DT_STRTAB);
    const Elf64_Rela *slots = (const void *)dynamic_entry(map, table_tag);
    for (size_t i = 0; i < dynamic_entry(map, size_tag) / sizeof *slots; i++)
        redirect(library, names + symbols[ELF64_R_SYM(slots[i].r_info)].st_name,
                 (void *)(map->l_addr + slots[i].r_offset));
}

void fault_injector_attach(const char *prefix)
{
    for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next) {
        if (strncmp(basename(map->l_name), prefix, strlen(prefix)) != 0)
            continue;
        void *library = dlopen(map->l_name, RTLD_LAZY | RTLD_NOLOAD);
        require(library);
        redirect_table(library, map, DT_JMPREL, DT_PLTRELSZ);
        redirect_table(library, map, DT_RELA, DT_RELASZ);
    }
}

void fault_injector_arm(size_t number)
{
    result = NULL;
    calls_left = number;
}

const struct fault *fault_injector_result(void)
{
    return result;
}
