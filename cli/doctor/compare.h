/* What two hosts tell each other about themselves, and what follows from the differences. */
#ifndef CLI_DOCTOR_COMPARE_H
#define CLI_DOCTOR_COMPARE_H

/* `dialled` is the host that we connect to, or NULL. */
void describe_this_host(char *host_info, const char *dialled);

void compare_hosts(const char *ours, const char *theirs);

#endif
