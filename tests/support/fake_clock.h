/* A monotonic clock that tests can advance. A program that links fake_clock_dep replaces the C
 * library's calls, so the library under test needs no hook. The clock also runs by itself.
 *
 * Timerfds and futex deadlines follow it. Condition variables and other processes do not. */
#ifndef KVF_TESTS_FAKE_CLOCK_H
#define KVF_TESTS_FAKE_CLOCK_H

#include <stdbool.h>
#include <stdint.h>

void fake_clock_advance(uint64_t ns);

/* While set, the calling thread advances the clock where it would sleep, in nanosleep() or in a
 * ppoll() with a timeout. Use it only while no other thread or process has work to finish. */
void fake_clock_skip_sleeps(bool skip);

/* From here on, real time hardly moves the clock, so a busy machine changes no RTT that the library
 * measures. For programs whose agents have no threads. */
void fake_clock_stop(void);

#endif
