/* Two agents that connect, read, write, notify and cancel, on a clock and with random numbers that
 * are the same for each input. A fuzzer puts itself between them. */
#ifndef KVF_TESTS_CONVERSATION_H
#define KVF_TESTS_CONVERSATION_H

#include "fuzz.h"

/* Returns whether all of it succeeded. Whatever the two hear, neither may touch memory that it has
 * not registered, nor change what it only sends. Cancelling on a direct route would wait in
 * real time. */
bool converse(const char *backend, const struct kvf_param *params, size_t count, bool may_cancel,
              bool has_long_blocks);

#endif
