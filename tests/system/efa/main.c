/* LIBFABRIC on the fake EFA: on_p5 test_efa [PATTERN] */
#include "fixture.h"

int main(int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], PROCESS_ARGUMENT) == 0)
        return process_serve(argv[2]);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    setenv(PROCESS_BACKEND, "LIBFABRIC", 1);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_CUDA_IPC", "0", 1);
    setenv("KVFERRY_CPUS", "2", 1);
    require(getenv("KVFERRY_SYSFS") && !application_load());
    return test_routes() + test_failures() + test_bad_input() != 0;
}
