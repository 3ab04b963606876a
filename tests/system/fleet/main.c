/* Access control, limits and recovery on one route: test_fleet SETUP [PATTERN] */
#include "fleet.h"
#include "support/target.h"

#include <unistd.h>

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    route = argc > 1 ? setup_named(argv[1]) : NULL;
    if (!route) {
        fprintf(stderr, "usage: test_fleet SETUP [PATTERN]\n");
        return 2;
    }
    static struct setup threaded;
    threaded = *route;
    threaded.agent_flags = 0;
    route = &threaded;
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    close_range(STDERR_FILENO + 1, ~0U,
                0); /* some tests connect to or cut every socket that we have */
    setenv("KVFERRY_LOG_LEVEL", "ERROR", 0);

    int failed = test_access();
    failed += test_limits();
    failed += test_recovery();
    failed += test_unauthenticated();
    return failed != 0;
}
