/* One suite for every backend, route and kind of memory. */
#include "conformance/suites.h"
#include "support/pair.h"

static int usage(void)
{
    fprintf(stderr, "usage: test_conformance SETUP [--memory LOCAL-REMOTE] [PATTERN]\n"
                    "SETUP is one of support/setup.c. Memory is dram, pinned, vram or chunks.\n");
    return 2;
}

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    const struct setup *named = argc > 1 ? setup_named(argv[1]) : NULL;
    if (!named)
        return usage();
    static struct setup setup;
    setup = *named;
    pair_setup = &setup;

    bool has_memory = argc > 2 && strcmp(argv[2], "--memory") == 0;
    int pattern = has_memory ? 4 : 2;
    if (argc < pattern || argc > pattern + 1 ||
        (has_memory && !setup_choose_memory(&setup, argv[3])))
        return usage();
    if (argc > pattern)
        cmocka_set_test_filter(argv[pattern]);

    bool needs_gpu = setup.memory[HERE] != POOL_DRAM || setup.memory[THERE] != POOL_DRAM;
    const char *why_not = needs_gpu ? pool_find_gpu() : NULL;
    if (why_not) {
        fprintf(stderr, "%s memory needs a GPU, and there is none: %s\n", argv[3], why_not);
        return 1;
    }

    int failed = test_transfers();
    failed += test_registration();
    failed += test_notifications();
    failed += test_faults();
    if (setup_has_vram(&setup))
        failed += test_gpu();
    return failed != 0;
}
