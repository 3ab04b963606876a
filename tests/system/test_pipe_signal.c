/* A libcurl that raises SIGPIPE wherever it may send, under an application that would die of it. */
#include "support/testing.h"

#include <dlfcn.h>
#include <kvferry/exchange.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static int broken_pipe;
static atomic_uint performances, cleanups;
static char nobody[32];

/* NOLINTBEGIN(misc-use-internal-linkage): the plugins call these in place of libcurl's. */
KVF_API int curl_multi_perform(void *multi, int *running);
KVF_API int curl_multi_cleanup(void *multi);
/* NOLINTEND(misc-use-internal-linkage) */

static void raise_and_find(const char *name, void *function_out)
{
    require(write(broken_pipe, "", 1) < 0);
    void *library = dlopen("libcurl.so.4", RTLD_LAZY | RTLD_NOLOAD);
    require(library);
    *(void **)function_out = dlsym(library, name);
}

int curl_multi_perform(void *multi, int *running)
{
    int (*genuine)(void *, int *);
    raise_and_find(__func__, (void *)&genuine);
    performances++;
    return genuine(multi, running);
}

int curl_multi_cleanup(void *multi)
{
    int (*genuine)(void *);
    raise_and_find(__func__, (void *)&genuine);
    cleanups++;
    return genuine(multi);
}

static void expect_signal_raised_and_left_unblocked(void)
{
    sigset_t blocked;
    require(!pthread_sigmask(SIG_BLOCK, NULL, &blocked));
    assert_false(sigismember(&blocked, SIGPIPE));
    assert_true(atomic_exchange(&performances, 0) && atomic_exchange(&cleanups, 0));
}

static void a_query_of_objects_survives(void **state)
{
    (void)state;
    kvf_agent *agent =
        make_agent("me", NULL, "OBJ",
                   PARAMS({"endpoint_override", nobody}, {"bucket", "cache"}, {"access_key", "me"},
                          {"secret_key", "none"}, {"max_attempts", "1"}));
    struct kvf_stored answer;
    expect_error(
        kvf_storage_query(agent, KVF_MEM_OBJECT, (const char *[]){"key"}, 1, NULL, &answer),
        KVF_ERR_BACKEND, nobody);
    kvf_agent_destroy(agent);
    expect_signal_raised_and_left_unblocked();
}

static void publishing_to_etcd_survives(void **state)
{
    (void)state;
    setenv("NIXL_ETCD_ENDPOINTS", nobody, 1);
    kvf_agent *agent = make_agent("me", NULL, "TCP", NULL);
    kvf_exchange *exchange;
    expect_ok(kvf_exchange_create(agent, NULL, &exchange));
    expect_error(kvf_exchange_send(exchange, NULL, 0, NULL, NULL), KVF_ERR_DISCONNECTED, nobody);
    kvf_exchange_destroy(exchange);
    kvf_agent_destroy(agent);
    expect_signal_raised_and_left_unblocked();
}

int main(void)
{
    int ends[2];
    require(signal(SIGPIPE, SIG_DFL) != SIG_ERR && !pipe(ends) && !close(ends[0]));
    broken_pipe = ends[1];

    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int deaf = socket(AF_INET, SOCK_STREAM, 0);
    require(deaf >= 0 && !bind(deaf, (struct sockaddr *)&address, sizeof address));
    require(!getsockname(deaf, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    snprintf(nobody, sizeof nobody, "http://127.0.0.1:%u", ntohs(address.sin_port));

    keep_to_loopback();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_query_of_objects_survives),
        cmocka_unit_test(publishing_to_etcd_survives),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
