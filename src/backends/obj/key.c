/* Some servers, and proxies before them, take a key for a path: "a//b" and "x/../a/b" are then both
 * "a/b", and "../other/k" is in another bucket. So a part between slashes that is empty, "." or
 * ".." is stored with a percent sign before it. One that already looks like that gets one more,
 * which keeps any two keys apart. Every other key is stored as it is. */
#include "backends/obj/obj.h"

static bool needs_escape(const char *part, size_t length)
{
    size_t signs = strspn(part, "%");
    size_t dots = strspn(part + signs, ".");
    return dots <= 2 && signs + dots == length;
}

kvf_status key_for_store(const struct store *store, const char *key, char stored[MAX_KEY_BYTES + 1])
{
    size_t used = 0;
    for (const char *part = key;;) {
        size_t length = strcspn(part, "/");
        bool is_escaped = store->escapes_keys && needs_escape(part, length);
        if (used + is_escaped + length > MAX_KEY_BYTES)
            return KVF_FAIL(KVF_ERR_LIMIT, "a key can have %d bytes, and '%.40s...' needs more",
                            MAX_KEY_BYTES, key);
        if (is_escaped)
            stored[used++] = '%';
        memcpy(stored + used, part, length + 1); /* with its slash, or the terminator */
        if (!part[length])
            return KVF_OK;
        used += length + 1;
        part += length + 1;
    }
}
