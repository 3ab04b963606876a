#include <stdio.h>
#include <string.h>

#include "commands.h"
#include "fail.h"

static void print_help(void)
{
    puts("Usage: kvferry COMMAND [FLAG...]\n"
         "\n"
         "Commands:\n"
         "  info       List versions, backends, their options and their devices\n"
         "  bench      Measure transfers between processes, or to storage\n"
         "  doctor     Find out why transfers are slow or do not connect\n"
         "\n"
         "Flags:\n"
         "  --help     Describe kvferry, or the command before it\n"
         "  --version  Print the library's version");
}

int main(int argc, char **argv)
{
    if (argc < 2)
        refuse("name a command, info, bench or doctor; see kvferry --help");

    const char *command = argv[1];
    if (strcmp(command, "info") == 0)
        info_command(argc - 2, argv + 2);
    else if (strcmp(command, "bench") == 0)
        bench_command(argc - 2, argv + 2);
    else if (strcmp(command, "doctor") == 0)
        doctor_command(argc - 2, argv + 2);
    else if (strcmp(command, "--help") != 0 && strcmp(command, "--version") != 0)
        refuse("unknown command '%s'; see kvferry --help", command);
    else if (argc > 2)
        refuse("unexpected argument '%s' after %s", argv[2], command);
    else if (strcmp(command, "--help") == 0)
        print_help();
    else
        printf("kvferry %s\n", kvf_version());

    flush_output();
    return 0;
}
