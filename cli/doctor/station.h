/* An agent with the memory that trials need. Both ends of a trial are stations. */
#ifndef CLI_DOCTOR_STATION_H
#define CLI_DOCTOR_STATION_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

#include "doctor/findings.h"

#define TRIAL_BYTES ((size_t)8 << 20)
#define CARD_BYTES ((size_t)8 << 10)

/* Other hosts rely on this layout. It lies at one of a few agreed addresses, so that metadata is
 * all that a peer needs, and it can be tried even if no route leads back. */
struct arena {
    char card[CARD_BYTES];            /* lines of a key and a value, about the host */
    unsigned char inbox[TRIAL_BYTES]; /* the peer writes it, and reads it back */
    unsigned char own[TRIAL_BYTES];   /* the local side of our requests */
    char digest[DIGEST_BYTES];        /* registered only once it is final */
};

struct station {
    kvf_agent *agent;
    int timeout_s;
    struct arena *arena;
    uint64_t gpu_inbox, gpu_own; /* 0 without a GPU */
    char backends[256];          /* those that have the memory, with commas */
};

/* Leaves out, as a failure, each of `backends` that cannot start. Returns whether any did. */
bool station_open(struct station *station, const char *name, const char *backends, bool with_gpu,
                  int timeout_s);

void station_publish_digest(const struct station *station);

void card_add(char *card, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Copies the value of the index-th line with that key. */
bool card_find(const char *card, const char *key, size_t index, char *value, size_t capacity);

/* The address of the peer's arena, or 0 if its metadata has none. */
uint64_t station_find_arena(const struct station *station, const char *peer);

bool station_sees_digest(const struct station *station, const char *peer);

#endif
