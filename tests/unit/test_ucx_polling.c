/* UCX on a transport that never wakes its worker, as EFA's do not. UCX's own TCP stands in: this
 * program replaces two of UCX's functions, to hide its events and to list another transport. */
#include "support/neighbours.h"
#include "support/pci_hosts.h"

#include <dlfcn.h>
#include <sys/eventfd.h>

static const char *listed_transport;
static int silent_fd, replaced_fds;

/* NOLINTBEGIN(misc-use-internal-linkage): the plugin finds these before UCX's. */
KVF_API int8_t ucp_worker_get_efd(void *worker, int *fd_out);
KVF_API void ucp_context_print_info(void *context, FILE *stream);
/* NOLINTEND(misc-use-internal-linkage) */

int8_t ucp_worker_get_efd(void *worker, int *fd_out)
{
    (void)worker;
    replaced_fds++;
    *fd_out = silent_fd;
    return 0;
}

void ucp_context_print_info(void *context, FILE *stream)
{
    void *symbol = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), __func__);
    __typeof__(ucp_context_print_info) *print;
    require(symbol);
    memcpy((void *)&print, (void *)&symbol, sizeof print);
    print(context, stream);
    fprintf(stream, "#      resource 9  :  md 9  dev 9  flags -- %s/efa\n", listed_transport);
}

static void expect_a_sleeping_target_to_answer(const char *transport)
{
    listed_transport = transport;
    replaced_fds = 0;
    const struct kvf_param *params = PARAMS({"own_tcp", "no"});
    struct neighbours both =
        neighbours_open(make_agent("a", NULL, "UCX", params), make_agent("b", NULL, "UCX", params));
    assert_true(replaced_fds >= 2);
    sleep_ms(50); /* so that the workers have stopped spinning */
    expect_text(neighbours_move(&both, NULL).route_reason, "UCX over tcp");
    neighbours_close(&both);
}

static void srd_is_polled(void **state)
{
    (void)state;
    expect_a_sleeping_target_to_answer("srd");
}

static void ud_is_polled_on_a_host_with_efa(void **state)
{
    (void)state;
    pci_host_p5();
    expect_a_sleeping_target_to_answer("ud_verbs");
    pci_host_remove();
}

int main(void)
{
    silent_fd = eventfd(0, EFD_CLOEXEC);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(srd_is_polled),
        cmocka_unit_test(ud_is_polled_on_a_host_with_efa),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
