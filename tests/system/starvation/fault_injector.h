/* Makes one allocation, system call or UCX call fail. It redirects the calls of the loaded kvferry
 * libraries alone, so the test, the C library and UCX itself are not affected. */
#ifndef KVF_TESTS_FAULT_INJECTOR_H
#define KVF_TESTS_FAULT_INJECTOR_H

#include <stddef.h>

struct fault {
    const char *call;
    const char *cause; /* part of what an error should say of it */
};

/* Takes over the calls of the libraries whose file names begin so. */
void fault_injector_attach(const char *prefix);

/* Fails the call of that number, counted from 1 on all threads together; 0 fails none. */
void fault_injector_arm(size_t number);

/* NULL while the call has not come. */
const struct fault *fault_injector_result(void);

#endif
