/* One suite for every backend, route and kind of memory. */
#include "conformance/suites.h"
#include "support/pair.h"
#include "support/stored.h"

#define SKIPPED 77

/* Containers often deny io_uring. */
static bool lacks_io_uring(const struct setup *setup)
{
    char *devices = NULL;
    if (strcmp(setup->reason, "io_uring") != 0 || kvf_backend_devices("POSIX", &devices))
        return false;
    bool lacks = strstr(devices, "alone");
    fputs(devices, stderr);
    kvf_free(devices);
    return lacks;
}

static int usage(void)
{
    fprintf(stderr, "usage: test_conformance SETUP [--memory LOCAL-REMOTE] [PATTERN]\n"
                    "       test_conformance --backend NAME [--memory LOCAL-REMOTE] [PATTERN]\n"
                    "SETUP is one of support/setup.c. Memory is dram, allocated, pinned, vram or\n"
                    "chunks, and for storage the remote one is file or object.\n"
                    "With hip_ in front, it is on the fake HIP.\n");
    return 2;
}

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    const struct setup *named = argc > 1 ? setup_named(argv[1]) : NULL;
    if (argc > 2 && strcmp(argv[1], "--backend") == 0) {
        named = setup_for_backend(argv[2]);
        argc--;
        argv++;
    }
    if (!named)
        return usage();
    static struct setup setup;
    setup = *named;
    pair_setup = &setup;
    stored_object_backend = setup.backend;

    bool has_memory = argc > 2 && strcmp(argv[2], "--memory") == 0;
    int pattern = has_memory ? 4 : 2;
    if (argc < pattern || argc > pattern + 1 ||
        (has_memory && !setup_choose_memory(&setup, argv[3])))
        return usage();
    if (argc > pattern)
        cmocka_set_test_filter(argv[pattern]);

    bool needs_gpu = pool_needs_gpu(setup.memory[HERE]) || pool_needs_gpu(setup.memory[THERE]);
    const char *why_not = needs_gpu ? pool_find_gpu() : NULL;
    if (why_not) {
        fprintf(stderr, "%s memory needs a GPU, and there is none: %s\n", argv[3], why_not);
        return 1;
    }

    if (lacks_io_uring(&setup))
        return SKIPPED;

    int failed = test_transfers();
    failed += test_registration();
    failed += setup_is_storage(&setup) ? test_storage() : test_notifications();
    failed += test_faults();
    if (setup_has_vram(&setup) && !setup_is_storage(&setup))
        failed += test_gpu();
    if (setup_has_allocation(&setup))
        failed += test_allocated();
    return failed != 0;
}
