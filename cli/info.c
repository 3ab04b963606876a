#include <stdio.h>
#include <string.h>

#include "commands.h"
#include "fail.h"
#include "gpu.h"
#include "parts/parts.h"

static void print_memory_types(uint32_t mem_types)
{
    static const char *const names[] = {
        [KVF_MEM_DRAM] = "DRAM",     [KVF_MEM_VRAM] = "VRAM", [KVF_MEM_BLOCK] = "BLOCK",
        [KVF_MEM_OBJECT] = "OBJECT", [KVF_MEM_FILE] = "FILE",
    };

    printf("  Memory types:");
    for (size_t type = 0; type < sizeof names / sizeof *names; type++) {
        if (mem_types & (1U << type))
            printf(" %s", names[type]);
    }
    putchar('\n');
}

static void print_options(const char *backend)
{
    for (size_t index = 0;; index++) {
        struct kvf_option_info option = {.size = sizeof option};
        kvf_status status = kvf_backend_option(backend, index, &option);
        if (status == KVF_ERR_NOT_FOUND)
            return;
        require(status, "list a backend's options");
        if (index == 0)
            puts("  Options:");
        printf("    %s (%s; default \"%s\")\n", option.name, option.accepts, option.default_value);
        printf("        %s\n", option.help);
    }
}

static void print_devices(const char *backend)
{
    char *devices;
    if (kvf_backend_devices(backend, &devices) != KVF_OK) {
        printf("  Devices: unknown: %s\n", kvf_last_error());
        return;
    }

    puts(*devices ? "  Devices:" : "  Devices: none");
    char *rest;
    for (char *line = strtok_r(devices, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        printf("    %s\n", line);
    kvf_free(devices);
}

static void print_backend(const struct kvf_backend_info *backend)
{
    printf("\n%s: %s\n", backend->name, backend->summary);
    if (backend->unavailable) {
        printf("  Unavailable: %s\n", backend->unavailable);
        return;
    }
    printf("  Version: %s\n", backend->version);
    print_memory_types(backend->mem_types);
    print_options(backend->name);
    print_devices(backend->name);
}

static void print_gpus(void)
{
    const char *unavailable = gpu_start();
    int version = gpu_driver_version();
    puts("\nCUDA: NVIDIA's driver, for VRAM");
    if (version)
        printf("  Version: %d.%d\n", version / 1000, version % 1000 / 10);
    if (unavailable) {
        printf("  GPUs: none: %s\n", unavailable);
        return;
    }
    puts("  GPUs:");
    for (int index = 0; index < gpu_count(); index++) {
        char name[256];
        gpu_name(index, name, sizeof name);
        printf("    %d: %s\n", index, name);
    }
}

static void print_missing_part(const char *part, const char *cure)
{
    printf("  %s\n      %s\n", part, cure);
}

void info_command(int argc, char **argv)
{
    if (argc > 0) {
        if (strcmp(argv[0], "--help") != 0)
            refuse("info takes no arguments, but was given '%s'", argv[0]);
        puts("Usage: kvferry info\n\nLists versions, backends with their options and devices, "
             "GPUs,\nand the parts that this installation lacks.");
        return;
    }

    printf("kvferry %s\n", kvf_version());
    for (size_t index = 0;; index++) {
        struct kvf_backend_info backend = {.size = sizeof backend};
        kvf_status status = kvf_backend_describe(index, &backend);
        if (status == KVF_ERR_NOT_FOUND)
            break;
        require(status, "list the backends");
        print_backend(&backend);
    }
    print_gpus();
    puts("\nMissing from this installation:");
    if (!list_missing_parts(print_missing_part))
        puts("  nothing");
}
