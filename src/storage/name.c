/* How a registration names its file or object. */
#include "base/text.h"
#include "storage/storage.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

static bool add_flag(struct word word, int *flags)
{
    static const struct {
        const char *name;
        int flag;
    } known[] = {
        {"direct", O_DIRECT}, {"sync", O_SYNC}, {"noatime", O_NOATIME}, {"create", O_CREAT}};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (word_is(word, known[i].name)) {
            *flags |= known[i].flag;
            return true;
        }
    }
    return false;
}

/* Any other text is a remark beside a descriptor, which NIXL's clients count on. */
static bool names_a_path(const char *name)
{
    return name && (strncmp(name, "ro", 2) == 0 || strncmp(name, "rw", 2) == 0) &&
           (name[2] == ':' || (name[2] == ',' && strchr(name, ':')));
}

static kvf_status parse_path(const char *name, struct file_name *parsed)
{
    parsed->open_flags = name[1] == 'o' ? O_RDONLY : O_RDWR;
    const char *at = name + 2;
    while (*at == ',') {
        struct word word = {at + 1, (int)strcspn(at + 1, ",:")};
        if (!add_flag(word, &parsed->open_flags))
            return KVF_FAIL(KVF_ERR_INVALID,
                            "'%.*s' is none of the flags direct, sync, noatime and create",
                            word.length, word.text);
        at = word.text + word.length;
    }
    parsed->text = at + 1;
    return *parsed->text ? KVF_OK : KVF_FAIL(KVF_ERR_INVALID, "'%s' has no path", name);
}

kvf_status file_name_parse(kvf_mem_type type, uint64_t id, const char *name, char spare[24],
                           struct file_name *parsed_out)
{
    *parsed_out = (struct file_name){.type = type, .id = id};
    if (type != KVF_MEM_OBJECT)
        return names_a_path(name) ? parse_path(name, parsed_out) : KVF_OK;
    snprintf(spare, 24, "%" PRIu64, id);
    parsed_out->text = name && *name ? name : spare;
    return KVF_OK;
}

char *file_name_label(const struct file_name *name)
{
    char *label;
    int length = name->text ? asprintf(&label, "%s '%s'",
                                       name->type == KVF_MEM_OBJECT ? "object" : "file", name->text)
                            : asprintf(&label, "file descriptor %" PRIu64, name->id);
    return length < 0 ? NULL : label;
}
