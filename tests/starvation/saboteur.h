/* Makes one allocation, system call or UCX call fail. It redirects the calls of the loaded kvferry
 * libraries alone, so the test, the C library and UCX itself are not affected. */
#ifndef KVF_TESTS_SABOTEUR_H
#define KVF_TESTS_SABOTEUR_H

#include <stddef.h>

struct sabotage {
    const char *call;
    const char *cause; /* part of what an error should say of it */
};

/* Takes over the calls of the libraries whose file names begin so. */
void saboteur_enter(const char *prefix);

/* Fails the call of that number, counted from 1 on all threads together; 0 fails none. */
void saboteur_aim(size_t number);

/* NULL while the call has not come. */
const struct sabotage *saboteur_result(void);

#endif
