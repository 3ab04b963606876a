/* Registering mapped files, on a small tmpfs in a mount namespace of this program's own. Each test
 * runs again with ioctl() and madvise() standing in for a kernel older than 5.14. */
#include "support/testing.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROOM (4 * MIB)
#define HUGE_BYTES (1024 * MIB)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define FIRST_NEW_ADVICE 22

static bool is_old_kernel, has_small_tmpfs;
static size_t mapping_queries, files_opened;
static kvf_agent *agent;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
KVF_API int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    mapping_queries += _IOC_TYPE(request) == 'f';
    errno = ENOTTY;
    return is_old_kernel && _IOC_TYPE(request) == 'f'
               ? -1
               : (int)syscall(SYS_ioctl, fd, request, argument);
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
KVF_API int madvise(void *address, size_t length, int advice)
{
    errno = EINVAL;
    return is_old_kernel && advice >= FIRST_NEW_ADVICE
               ? -1
               : (int)syscall(SYS_madvise, address, length, advice);
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
KVF_API FILE *fopen(const char *path, const char *mode)
{
    files_opened++;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? NULL : fdopen(fd, mode);
}

struct file {
    char path[64];
    int fd;
    char *bytes;
    size_t length;
};

static struct file map_sparse(const char *folder, size_t length, int protection, int sharing)
{
    struct file file = {.length = length};
    snprintf(file.path, sizeof file.path, "%s/mapped XXXXXX", folder);
    file.fd = mkstemp(file.path);
    require(file.fd >= 0 && !ftruncate(file.fd, (off_t)length));
    file.bytes = mmap(NULL, length, protection, sharing, file.fd, 0);
    require(file.bytes != MAP_FAILED);
    return file;
}

static void discard(const struct file *file)
{
    munmap(file->bytes, file->length);
    close(file->fd);
    unlink(file->path);
}

static size_t allocated_bytes(const struct file *file)
{
    struct stat status;
    require(!fstat(file->fd, &status));
    return (size_t)status.st_blocks * 512;
}

static size_t resident_bytes(void *bytes, size_t length)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char *pages = malloc(length / page);
    require(pages && !mincore(bytes, length, pages));
    size_t resident = length - page * count_bytes(pages, length / page, 0);
    free(pages);
    return resident;
}

static kvf_status try_registering(const void *bytes, size_t length, uint64_t flags)
{
    struct kvf_desc region = block_at(bytes, length);
    struct kvf_register_opts opts = {.size = sizeof opts, .flags = flags};
    kvf_status status = kvf_memory_register(agent, KVF_MEM_DRAM, &region, 1, &opts);
    return status ? status : kvf_memory_deregister(agent, KVF_MEM_DRAM, &region, 1);
}

static void need_small_tmpfs(void)
{
    if (!has_small_tmpfs)
        skip();
}

static void a_file_larger_than_its_tmpfs_is_refused_without_filling_it(void **state)
{
    (void)state;
    need_small_tmpfs();
    const int ways[][2] = {
        {READ_WRITE, MAP_SHARED}, {PROT_READ, MAP_SHARED}, {READ_WRITE, MAP_PRIVATE}};
    for (size_t i = 0; i < 2 * COUNT_OF(ways); i++) {
        struct file file = map_sparse("/dev/shm", 2 * ROOM, ways[i / 2][0], ways[i / 2][1]);
        if (i % 2)
            unlink(file.path);
        expect_error(try_registering(file.bytes, file.length, 0), KVF_ERR_INVALID, "no room");
        expect_text(kvf_last_error(), file.path);
        assert_true(allocated_bytes(&file) < ROOM / 2);
        discard(&file);
    }
}

static void registering_takes_the_space_that_requests_will_need(void **state)
{
    (void)state;
    need_small_tmpfs();
    struct file first = map_sparse("/dev/shm", 3 * ROOM / 4, READ_WRITE, MAP_SHARED);
    struct file second = map_sparse("/dev/shm", 3 * ROOM / 4, READ_WRITE, MAP_SHARED);
    unlink(second.path);
    expect_ok(try_registering(first.bytes + 1, first.length - 2, 0));
    expect_error(try_registering(second.bytes, second.length, 0), KVF_ERR_INVALID, "no room");
    memset(first.bytes, OURS, first.length);
    expect_ok(try_registering(first.bytes, first.length, 0));
    discard(&first);
    discard(&second);
}

static void a_full_tmpfs_is_noticed_without_a_free_descriptor(void **state)
{
    (void)state;
    need_small_tmpfs();
    struct file file = map_sparse("/dev/shm", 2 * ROOM, READ_WRITE, MAP_SHARED);
    kvf_agent_destroy(make_threadless_tcp_agent("gone")); /* with the descriptor that is kept */
    struct rlimit usual;
    require(!getrlimit(RLIMIT_NOFILE, &usual));
    require(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max}));
    kvf_status fitting = try_registering(file.bytes, ROOM / 2, 0);
    kvf_status whole = try_registering(file.bytes, file.length, 0);
    require(!setrlimit(RLIMIT_NOFILE, &usual));
    expect_ok(fitting);
    expect_error(whole, KVF_ERR_INVALID, "full");
    discard(&file);
}

static void a_sparse_file_on_disk_gets_its_blocks_only_for_writing(void **state)
{
    (void)state;
    struct file file = map_sparse(".", ROOM, READ_WRITE, MAP_SHARED);
    require(pwrite(file.fd, "kept", 4, MIB) == 4);
    expect_ok(try_registering(file.bytes, file.length, 0));
    assert_true(allocated_bytes(&file) >= ROOM);
    assert_string_equal(file.bytes + MIB, "kept");
    discard(&file);

    struct statfs fs;
    if (!statfs(".", &fs) && fs.f_type == TMPFS_MAGIC)
        skip();
    const int ways[][3] = {{PROT_READ, MAP_SHARED, 0},
                           {READ_WRITE, MAP_PRIVATE, 0},
                           {READ_WRITE, MAP_SHARED, KVF_REGISTER_READ_ONLY}};
    for (size_t i = 0; i < 2 * COUNT_OF(ways); i++) {
        const int *way = ways[i / 2];
        file = map_sparse(".", HUGE_BYTES, way[0], way[1]);
        if (i % 2)
            unlink(file.path);
        expect_ok(try_registering(file.bytes, file.length, (uint64_t)way[2]));
        assert_true(resident_bytes(file.bytes, file.length) < HUGE_BYTES / 4);
        discard(&file);
    }
}

static void anonymous_memory_stays_untouched(void **state)
{
    (void)state;
    const int ways[] = {MAP_PRIVATE, MAP_SHARED};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        void *bytes =
            mmap(NULL, HUGE_BYTES, READ_WRITE, ways[i] | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        require(bytes != MAP_FAILED);
        expect_ok(try_registering(bytes, HUGE_BYTES, 0));
        assert_true(resident_bytes(bytes, HUGE_BYTES) < HUGE_BYTES / 4);
        munmap(bytes, HUGE_BYTES);
    }
}

static void an_allocated_file_is_not_rewritten_even_if_unlinked(void **state)
{
    (void)state;
    struct statfs fs;
    if (!statfs(".", &fs) && fs.f_type == TMPFS_MAGIC)
        skip();
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct usual[2];
    require(!syscall(SYS_capget, &header, usual));
    struct __user_cap_data_struct none[2] = {usual[0], usual[1]};
    none[0].effective = none[1].effective = 0;
    for (int way = 0; way < 4; way++) {
        bool is_allocated = way % 2;
        struct file file =
            map_sparse(".", is_allocated ? HUGE_BYTES / 4 : ROOM, READ_WRITE, MAP_SHARED);
        unlink(file.path);
        require(!madvise(file.bytes, file.length, MADV_RANDOM)); /* no readahead */
        require(!is_allocated || !posix_fallocate(file.fd, 0, (off_t)file.length));
        require(!syscall(SYS_capset, &header, way / 2 ? none : usual));
        kvf_status status = try_registering(file.bytes, file.length, 0);
        require(!syscall(SYS_capset, &header, usual));
        expect_ok(status);
        assert_true(allocated_bytes(&file) >= file.length);
        assert_true(!is_allocated || resident_bytes(file.bytes, file.length) < file.length / 4);
        discard(&file);
    }
}

static char *map_anonymous(size_t length)
{
    char *bytes = mmap(NULL, length, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(bytes != MAP_FAILED);
    return bytes;
}

static bool registers_new_memory(void)
{
    agent = make_threadless_tcp_agent("child");
    return try_registering(map_anonymous(HUGE_BYTES / 16), HUGE_BYTES / 16, 0) == KVF_OK;
}

static void anonymous_memory_opens_nothing_and_forks_as_before(void **state)
{
    (void)state;
    for (int is_wiped = 0; is_wiped < 2; is_wiped++) {
        char *bytes = memset(map_anonymous(MIB), OURS, MIB);
        require(!is_wiped || !madvise(bytes, MIB, MADV_WIPEONFORK));
        expect_ok(try_registering(bytes, MIB, 0));
        files_opened = 0;
        for (size_t length = MIB - 2; length; length = length * 7 / 8)
            expect_ok(try_registering(bytes + 1, length, 0));
        assert_int_equal(files_opened, 0);
        pid_t child = fork();
        if (!child) /* whose mappings are its own */
            _exit(count_bytes(bytes, MIB, is_wiped ? 0 : OURS) != MIB || !registers_new_memory());
        int ending = -1;
        require(child > 0 && waitpid(child, &ending, 0) == child);
        assert_int_equal(ending, 0);
        munmap(bytes, MIB);
    }
}

static void a_guard_page_in_anonymous_memory_is_found(void **state)
{
    (void)state;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t length = 3 * page; length <= 6 * page; length += page) {
        for (size_t start = page; start < length - page; start += page) {
            for (size_t end = start + page; end < length; end += page) {
                char *bytes = map_anonymous(length);
                require(!mprotect(bytes + start, end - start, PROT_NONE));
                expect_error(try_registering(bytes, length, 0), KVF_ERR_INVALID, "readable");
                munmap(bytes, length);
            }
        }
    }
}

static void a_list_in_any_order_shares_one_reading_of_proc(void **state)
{
    (void)state;
    struct kvf_desc regions[200];
    const size_t count = COUNT_OF(regions);
    const size_t each = 256 * KIB;
    struct file file = map_sparse(".", count * each, PROT_READ, MAP_SHARED);
    for (size_t i = 0; i < count; i++)
        regions[i] = block_at(file.bytes + (count - 1 - i) * each, each);
    mapping_queries = 0;
    expect_ok(kvf_memory_register(agent, KVF_MEM_DRAM, regions, count, NULL));
    assert_int_equal(mapping_queries, 1);
    expect_ok(kvf_memory_deregister(agent, KVF_MEM_DRAM, regions, count));
    require(!mprotect(file.bytes + each + each / 4, each / 4, PROT_NONE));
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, regions, count, NULL), KVF_ERR_INVALID,
                 "region 198");
    discard(&file);
}

static void a_fault_in_the_middle_of_a_region_is_found(void **state)
{
    (void)state;
    struct file file = map_sparse(".", 3 * MIB, READ_WRITE, MAP_SHARED);
    require(!ftruncate(file.fd, MIB));
    expect_error(try_registering(file.bytes, file.length, 0), KVF_ERR_INVALID, "file's end");
    require(mmap(file.bytes + 2 * MIB, MIB, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                 0) != MAP_FAILED);
    expect_error(try_registering(file.bytes, file.length, 0), KVF_ERR_INVALID, "file's end");
    require(!mprotect(file.bytes + MIB, MIB, PROT_NONE));
    expect_error(try_registering(file.bytes, file.length, 0), KVF_ERR_INVALID, "readable");
    discard(&file);
}

static void huge_pages_that_the_pool_lacks_are_refused(void **state)
{
    (void)state;
    void *bytes = mmap(NULL, HUGE_BYTES, READ_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED || read_number("/proc/sys/vm/nr_hugepages") ||
        read_number("/proc/sys/vm/nr_overcommit_hugepages"))
        skip();
    expect_error(try_registering(bytes, HUGE_BYTES, 0), KVF_ERR_INVALID, "huge pages");
    munmap(bytes, HUGE_BYTES);
}

static bool map_to_root(const char *path, unsigned id)
{
    int fd = open(path, O_WRONLY);
    return fd >= 0 && dprintf(fd, "0 %u 1", id) > 0 && !close(fd);
}

static bool become_root(void)
{
    unsigned user = geteuid();
    unsigned group = getegid();
    int fd = unshare(CLONE_NEWUSER | CLONE_NEWNS) ? -1 : open("/proc/self/setgroups", O_WRONLY);
    return fd >= 0 && dprintf(fd, "deny") > 0 && !close(fd) &&
           map_to_root("/proc/self/uid_map", user) && map_to_root("/proc/self/gid_map", group);
}

int main(void)
{
    has_small_tmpfs = (!unshare(CLONE_NEWNS) || become_root()) &&
                      !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
                      !mount("none", "/dev/shm", "tmpfs", 0, "size=4m");
    agent = make_threadless_tcp_agent("me");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_larger_than_its_tmpfs_is_refused_without_filling_it),
        cmocka_unit_test(registering_takes_the_space_that_requests_will_need),
        cmocka_unit_test(a_full_tmpfs_is_noticed_without_a_free_descriptor),
        cmocka_unit_test(a_sparse_file_on_disk_gets_its_blocks_only_for_writing),
        cmocka_unit_test(anonymous_memory_stays_untouched),
        cmocka_unit_test(an_allocated_file_is_not_rewritten_even_if_unlinked),
        cmocka_unit_test(anonymous_memory_opens_nothing_and_forks_as_before),
        cmocka_unit_test(a_guard_page_in_anonymous_memory_is_found),
        cmocka_unit_test(a_list_in_any_order_shares_one_reading_of_proc),
        cmocka_unit_test(a_fault_in_the_middle_of_a_region_is_found),
        cmocka_unit_test(huge_pages_that_the_pool_lacks_are_refused),
    };
    int failures = cmocka_run_group_tests_name("this kernel", tests, NULL, NULL);
    is_old_kernel = true;
    failures += cmocka_run_group_tests_name("an old kernel", tests, NULL, NULL);
    kvf_agent_destroy(agent);
    return failures;
}
