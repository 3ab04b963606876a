/* The one fact about a card that /sys lacks, from the host's libibverbs. */
#ifndef CLI_DOCTOR_VERBS_H
#define CLI_DOCTOR_VERBS_H

/* In bytes, or 0 if the library or the card cannot be opened. */
unsigned verbs_active_mtu(const char *card, unsigned port);

#endif
