#ifndef KVF_BASE_ERROR_H
#define KVF_BASE_ERROR_H

#include <kvferry/backend.h>

#include <errno.h>
#include <string.h>

#define ERROR_TEXT_BYTES 640

/* The system's words for an errno value, and the cure if it has but one. They last until the
 * thread's next call. Plugins use it too. */
static inline const char *errno_text(int number)
{
    static _Thread_local char text[96];
    if (number == EMFILE)
        return "Too many open files; raise `ulimit -n`";
    return strerror_r(number, text, sizeof text);
}

/* As KVF_FAIL(), followed by the text of errno. */
#define FAIL_ERRNO(status, ...)                                                                    \
    (kvf_set_error(__VA_ARGS__), KVF_FAIL(status, "%s: %s", kvf_last_error(), errno_text(errno)))
#define FAIL_NO_MEMORY(what) KVF_FAIL(KVF_ERR_NO_MEMORY, "out of memory for %s", what)
#define FAIL_NULL(argument) KVF_FAIL(KVF_ERR_INVALID, "%s is NULL", #argument)

#endif
