#include <inttypes.h>
#include <stdio.h>

#include "bench/flag_table.h"
#include "bench/side.h"
#include "commands.h"

static void run_in_group(struct flags *flags)
{
    /* Nobody should wait for a peer to learn this. A run that forks may not ask the library yet. */
    struct kvf_option_info option = {.size = sizeof option};
    if (flags->runtime != OWN_PROCESSES && kvf_backend_option(flags->backend, 0, &option) != KVF_OK)
        refuse("cannot use --backend %s: %s", flags->backend, kvf_last_error());

    struct group group = {.flags = flags};
    if (flags->runtime == RUNTIME_ETCD)
        group_join_by_etcd(&group);
    else if (flags->runtime == RUNTIME_ASIO)
        group_join_by_asio(&group);
    else
        group_fork(&group);
    group_start(&group);
    if (flags->runtime != OWN_PROCESSES && group.rank != 0)
        fprintf(stderr, "kvferry: joined as %s, with rank %" PRIu64 "; rank 0 prints the results\n",
                role_name(role_of(flags, group.rank)), group.rank);
    network_run(flags, &group);
    group_finish(&group);
}

void bench_command(int argc, char **argv)
{
    struct flags flags;
    flags_parse(&flags, argc, argv);
    if (flags.help) {
        flags_print_help();
    } else {
        flags_settle(&flags);
        sweep_check(&flags);
        if (flags_name_storage(&flags))
            storage_run(&flags);
        else
            run_in_group(&flags);
    }
    flags_free(&flags);
}
