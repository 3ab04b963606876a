/* KVFERRY_SECRET apart from any route: its proofs, its library, and the listener. */
#include "../exchange/node.h"
#include "metadata/exchange/frame.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#define SECRET "0123456789abcdef0123456789abcdef"
#define WITHOUT_OPENSSL "--without-openssl"

/* From Python's hmac module, for "role\0", 24 bytes of 1, 24 of 2, and "subject". */
static void a_proof_is_hmac_sha256(void **state)
{
    (void)state;
    static const uint8_t expected[] = {0x07, 0x2D, 0x46, 0xBD, 0x5C, 0xDC, 0xA6, 0xD8,
                                       0xCF, 0x75, 0x09, 0x2E, 0x7C, 0x88, 0xB3, 0x6C,
                                       0x54, 0x3D, 0x63, 0x3E, 0xC7, 0x52, 0x95, 0x5E};
    struct claim claim = {.role = "role", .subject = {"subject", 7}};
    memset(&claim.challenge, 1, sizeof claim.challenge);
    memset(&claim.response, 2, sizeof claim.response);
    char *secret = NULL;
    setenv("KVFERRY_SECRET", SECRET, 1);
    expect_ok(secret_load(&secret));
    unsetenv("KVFERRY_SECRET");
    struct token proof;
    expect_ok(secret_prove(secret, &claim, &proof));
    assert_memory_equal(proof.bytes, expected, sizeof proof);
    expect_ok(secret_verify(secret, &claim, &proof));
    proof.bytes[sizeof proof - 1] ^= 1;
    expect_error(secret_verify(secret, &claim, &proof), KVF_ERR_MISMATCH, "KVFERRY_SECRET");
    secret_free(secret);
}

static int run_without_openssl(void)
{
    kvf_agent_destroy(make_agent("needs none", NULL, "TCP", NULL));
    setenv("KVFERRY_SECRET", SECRET, 1);
    kvf_agent *agent = NULL;
    expect_error(kvf_agent_create("a", NULL, &agent), KVF_ERR_UNSUPPORTED, "needs OpenSSL");
    return 0;
}

static void a_secret_without_openssl_is_an_error(void **state)
{
    (void)state;
    static const char *const names[] = {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1"};
    char folder[] = "/tmp/kvferry-crypto-XXXXXX";
    require(mkdtemp(folder));
    int inside = open(folder, O_DIRECTORY | O_CLOEXEC);
    require(inside >= 0);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        require(symlinkat("/dev/null", inside, names[i]) == 0);
    char path[64];
    snprintf(path, sizeof path, "LD_LIBRARY_PATH=%s", folder);
    char *arguments[] = {"test_secret", WITHOUT_OPENSSL, NULL};
    pid_t child;
    int ending = -1;
    require(posix_spawn(&child, "/proc/self/exe", NULL, NULL, arguments, (char *[]){path, NULL}) ==
            0);
    require(waitpid(child, &ending, 0) == child);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        unlinkat(inside, names[i], 0);
    close(inside);
    rmdir(folder);
    assert_int_equal(ending, 0);
}

static void an_empty_short_or_endless_secret_is_pointed_out(void **state)
{
    (void)state;
    static char endless[4098];
    memset(endless, 'x', sizeof endless - 1);
    const char *const warnings[][2] = {{"", "nobody is authenticated"}, {"hunter2", "guess"}};
    for (size_t i = 0; i < COUNT_OF(warnings); i++) {
        setenv("KVFERRY_SECRET", warnings[i][0], 1);
        capture_log();
        kvf_agent_destroy(make_agent("a", NULL, NULL, NULL));
        expect_text(captured_log(), warnings[i][1]);
    }
    kvf_agent *agent = NULL;
    setenv("KVFERRY_SECRET", endless, 1);
    expect_error(kvf_agent_create("a", NULL, &agent), KVF_ERR_LIMIT, "4096 bytes");
    unsetenv("KVFERRY_SECRET");
}

static struct node *join_with(const char *name, const char *secret, uint32_t flags)
{
    if (secret)
        setenv("KVFERRY_SECRET", secret, 1);
    struct node *node =
        node_join(name, (struct kvf_exchange_opts){.flags = flags, .listen_address = LOOPBACK});
    unsetenv("KVFERRY_SECRET");
    return node;
}

static void the_listener_serves_those_with_its_secret(void **state)
{
    (void)state;
    struct node *server = join_with("server", SECRET, KVF_EXCHANGE_LISTEN);
    struct node *client = join_with("client", SECRET, 0);
    expect_ok(fetch(client, "server", LOOPBACK, server->port, NULL));
    expect_transfer(client, server);
    expect_ok(kvf_exchange_send(client->exchange, LOOPBACK, server->port, NULL, NULL));
    assert_true(knows(server, "client"));

    struct node *impostor = join_with("client", NULL, 0);
    expect_error(kvf_exchange_invalidate(impostor->exchange, LOOPBACK, server->port),
                 KVF_ERR_MISMATCH, "KVFERRY_SECRET");
    assert_true(knows(server, "client"));
    expect_ok(kvf_exchange_invalidate(client->exchange, LOOPBACK, server->port));
    assert_false(knows(server, "client"));
    node_leave(impostor);
    node_leave(client);
    node_leave(server);
}

static void the_listener_and_its_clients_refuse_any_other(void **state)
{
    (void)state;
    const char *const cases[][3] = {{SECRET "!", SECRET, "different values of KVFERRY_SECRET"},
                                    {NULL, SECRET, "the client has none"},
                                    {SECRET, NULL, "it has no KVFERRY_SECRET"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct node *client = join_with("client", cases[i][0], 0);
        struct node *server = join_with("server", cases[i][1], KVF_EXCHANGE_LISTEN);
        expect_error(fetch(client, "server", LOOPBACK, server->port, NULL), KVF_ERR_MISMATCH,
                     cases[i][2]);
        expect_error(kvf_exchange_send(client->exchange, LOOPBACK, server->port, NULL, NULL),
                     KVF_ERR_MISMATCH, cases[i][2]);
        assert_false(knows(client, "server") || knows(server, "client"));
        node_leave(client);
        node_leave(server);
    }
}

static void say(int fd, const char *command, const void *payload, size_t length)
{
    struct frame_head head = frame_head(command, length);
    require(send(fd, &head, sizeof head, MSG_NOSIGNAL) == sizeof head &&
            send(fd, payload, length, MSG_NOSIGNAL) == (ssize_t)length);
}

static const char *hear(int fd, const char *command)
{
    static char payload[1024];
    memset(payload, 0, sizeof payload);
    struct frame_head head;
    require(recv(fd, &head, sizeof head, MSG_WAITALL) == sizeof head);
    assert_true(frame_is(&head, command, sizeof payload - 1));
    size_t length = frame_payload_bytes(&head);
    require(!length || recv(fd, payload, length, MSG_WAITALL) == (ssize_t)length);
    return payload;
}

/* A listener without the secret can only send the client's own proof back. */
static void a_client_trusts_no_listener_that_cannot_prove_itself(void **state)
{
    (void)state;
    int port;
    int listener = bind_loopback(&port);
    require(listen(listener, 1) == 0);
    struct node *client = join_with("client", SECRET, 0);
    expect_ok(kvf_exchange_fetch(client->exchange, "server", LOOPBACK, port, NULL));
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    require(fd >= 0);
    hear(fd, "HELO");
    say(fd, "DARE", &(struct token){{0}}, sizeof(struct token));
    const char *credentials = hear(fd, "AUTH");
    assert_null(memmem(credentials, sizeof(struct credentials), SECRET, 8));
    say(fd, "AUTH", credentials + offsetof(struct credentials, proof), sizeof(struct token));
    expect_error(kvf_exchange_wait(client->exchange, "server", TEST_TIMEOUT_MS), KVF_ERR_MISMATCH,
                 "cannot trust");
    close(fd);
    close(listener);
    node_leave(client);
}

static void a_proof_opens_one_connection_only(void **state)
{
    (void)state;
    struct node *server = join_with("server", SECRET, KVF_EXCHANGE_LISTEN);
    struct claim claim = {.role = CLIENT_ROLE};
    struct credentials recorded = {{{0}}, {{0}}};
    int first = connect_loopback(server->port);
    say(first, "HELO", "", 0);
    memcpy(&claim.challenge, hear(first, "DARE"), sizeof claim.challenge);
    expect_ok(secret_prove(SECRET, &claim, &recorded.proof));
    say(first, "AUTH", &recorded, sizeof recorded);
    hear(first, "AUTH");

    int second = connect_loopback(server->port);
    say(second, "AUTH", &recorded, sizeof recorded);
    expect_text(hear(second, "DONE") + 1, "out of turn");
    say(second, "HELO", "", 0);
    hear(second, "DARE");
    say(second, "AUTH", &recorded, sizeof recorded);
    expect_text(hear(second, "DONE") + 1, "different values");
    say(second, "SEND", "", 0);
    expect_text(hear(second, "DONE") + 1, "KVFERRY_SECRET");
    close(first);
    close(second);
    node_leave(server);
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], WITHOUT_OPENSSL) == 0)
        return run_without_openssl();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_proof_is_hmac_sha256),
        cmocka_unit_test(a_secret_without_openssl_is_an_error),
        cmocka_unit_test(an_empty_short_or_endless_secret_is_pointed_out),
        cmocka_unit_test(the_listener_serves_those_with_its_secret),
        cmocka_unit_test(the_listener_and_its_clients_refuse_any_other),
        cmocka_unit_test(a_client_trusts_no_listener_that_cannot_prove_itself),
        cmocka_unit_test(a_proof_opens_one_connection_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
