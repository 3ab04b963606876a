/* The one fact about a NIC that /sys lacks, from the host's libibverbs. */
#ifndef CLI_DOCTOR_VERBS_H
#define CLI_DOCTOR_VERBS_H

/* In bytes, or 0 if the library or the NIC cannot be opened. */
unsigned verbs_active_mtu(const char *nic, unsigned port);

#endif
