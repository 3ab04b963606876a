/* Pools that are a file or an object. A file's view maps it. An object's is a copy, which an agent
 * of its own reads and writes, at the store that the AWS variables name. */
#ifndef KVF_TESTS_STORED_H
#define KVF_TESTS_STORED_H

#include "support/pool.h"

extern const char *stored_object_backend; /* fills and reads the views of objects */

struct pool stored_open(enum pool_kind kind);
void stored_close(const struct pool *pool);
void stored_fetch(const struct pool *pool, size_t offset, size_t length);
void stored_store(const struct pool *pool);

#endif
