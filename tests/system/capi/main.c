#include "side.h"
#include "suites.h"

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s BACKEND\n", argv[0]);
        return EXIT_FAILURE;
    }
    backend_under_test = argv[1];
    keep_to_loopback();
    setenv("KVFERRY_LISTEN_ADDRESS", "127.0.0.1", 1);
    setenv("NIXL_CONFIG_FILE", "/dev/null", 1);
    const char *const in_the_way[] = {"KVFERRY_LOG_LEVEL", "NIXL_LOG_LEVEL",
                                      "NIXL_TELEMETRY_ENABLE", "NIXL_ETCD_ENDPOINTS",
                                      "NIXL_TCPSTORE_ENDPOINT"};
    for (size_t i = 0; i < COUNT_OF(in_the_way); i++)
        unsetenv(in_the_way[i]);

    int failed = run_containers();
    failed += run_backends();
    failed += run_metadata();
    failed += run_transfers();
    failed += run_notifications();
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
