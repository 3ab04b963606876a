/* One suite for every backend and route: test_conformance SETUP [PATTERN] */
#include "conformance/suites.h"
#include "support/pair.h"

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    pair_setup = argc > 1 ? setup_named(argv[1]) : NULL;
    if (!pair_setup) {
        fprintf(stderr, "usage: test_conformance SETUP [PATTERN]; see support/target.c\n");
        return 2;
    }
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    int failed = test_transfers();
    failed += test_registration();
    failed += test_notifications();
    failed += test_faults();
    return failed != 0;
}
