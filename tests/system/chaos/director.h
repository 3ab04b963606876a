/* Starts the members, and deals them their faults. */
#ifndef KVF_CHAOS_DIRECTOR_H
#define KVF_CHAOS_DIRECTOR_H

#include "board.h"

/* Members below this keep their process, so that a leak would show. */
#define LONG_LIVED 2

/* Runs for so long, or until SIGINT, and on until everything has happened once. Returns whether all
 * held. */
bool direct(unsigned seconds);

#endif
