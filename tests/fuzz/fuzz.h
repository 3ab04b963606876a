/* What all fuzzers share. Each runs in a network namespace of its own, so that no address in an
 * input leads anywhere. */
#ifndef KVF_TESTS_FUZZ_H
#define KVF_TESTS_FUZZ_H

#include "base/codec.h"
#include "base/util.h"

#include <stdlib.h>

/* Each fuzzer defines these two. An input that changes nothing must lead to success: that shows
 * that the fuzzer reaches its parser. */
void fuzz_prepare(void);
bool fuzz_succeeds(struct kvf_bytes input);

#define require(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
_Noreturn void give_up(const char *why, const char *file, int line);

/* Whether a call succeeded. A failure must be a known one, with a reason. */
bool went_well(kvf_status status);

/* Makes an agent without threads, and with the backend unless that is NULL. */
kvf_agent *make_agent(const char *name, const char *backend, const struct kvf_param *params,
                      size_t count);

/* An input is read as edits to a series of genuine messages, since random bytes would rarely get
 * past keys, tokens and lengths. */
struct tamperer {
    struct reader edits;
    unsigned messages_to_pass;
    uint8_t action;
};

struct tamperer tamperer_from(struct kvf_bytes input);

/* The caller frees the result. It has no spare room, so a read past its end is caught. */
struct writer tamper(struct tamperer *tamperer, struct kvf_bytes message);
/* As tamper(), for text. The length does not count the terminator. */
struct writer tamper_with_text(struct tamperer *tamperer, const char *text);

/* Gives a metadata blob the length and checksum that fit its contents. */
void reseal_metadata(struct writer *blob);

#endif
