/* The program's one answer, which ends it. Any thread may give it. */
#ifndef KVF_BACKENDS_OBJ_FETCHER_ANSWER_H
#define KVF_BACKENDS_OBJ_FETCHER_ANSWER_H

#include <aws/auth/credentials.h>

/* Starts a thread that ends the program when nobody waits for the answer, or it is overdue. */
void answer_watch(void);
/* Names what a failure is about. `server` may be NULL. Both must stay. */
void answer_set_subject(const char *description, const char *server);
__attribute__((format(printf, 1, 2))) _Noreturn void fail(const char *format, ...);
_Noreturn void succeed(const struct aws_credentials *credentials, uint64_t expiry_s);

#endif
