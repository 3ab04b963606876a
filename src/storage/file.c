/* Registered files and objects, and how a registration names them. */
#include "base/text.h"
#include "storage/internal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>

/* Returns 0 for an unknown name. */
static int flag_named(struct word word)
{
    static const struct {
        const char *name;
        int flag;
    } known[] = {
        {"direct", O_DIRECT}, {"sync", O_SYNC}, {"noatime", O_NOATIME}, {"create", O_CREAT}};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (word_is(word, known[i].name))
            return known[i].flag;
    }
    return 0;
}

/* NIXL's clients pass remarks beside open descriptors, so only a mode and a colon make a path. */
static bool names_a_path(const char *name)
{
    return name && (strncmp(name, "ro", 2) == 0 || strncmp(name, "rw", 2) == 0) &&
           (name[2] == ':' || (name[2] == ',' && strchr(name, ':')));
}

static kvf_status parse_path(const char *name, struct kvf_file *parsed)
{
    parsed->open_flags = name[1] == 'o' ? O_RDONLY : O_RDWR;
    const char *at = name + 2;
    while (*at == ',') {
        struct word word = {at + 1, (int)strcspn(at + 1, ",:")};
        if (!flag_named(word))
            return KVF_FAIL(KVF_ERR_INVALID,
                            "'%.*s' is none of the flags direct, sync, noatime and create",
                            word.length, word.text);
        parsed->open_flags |= flag_named(word);
        at = word.text + word.length;
    }
    parsed->name = at + 1;
    return *parsed->name ? KVF_OK : KVF_FAIL(KVF_ERR_INVALID, "'%s' has no path", name);
}

kvf_status file_name_parse(kvf_mem_type type, uint64_t id, const char *name, char spare[24],
                           struct kvf_file *parsed_out)
{
    *parsed_out = (struct kvf_file){.size = sizeof *parsed_out, .type = type, .id = id};
    if (type != KVF_MEM_OBJECT)
        return names_a_path(name) ? parse_path(name, parsed_out) : KVF_OK;
    snprintf(spare, 24, "%" PRIu64, id);
    parsed_out->name = name && *name ? name : spare;
    return KVF_OK;
}

struct label file_label(const struct kvf_file *file)
{
    struct label label;
    if (file->name)
        snprintf(label.text, sizeof label.text, "%s '%.190s'",
                 file->type == KVF_MEM_OBJECT ? "object" : "file", file->name);
    else
        snprintf(label.text, sizeof label.text, "file descriptor %" PRIu64, file->id);
    return label;
}

kvf_status storage_file_open(struct storage *storage, const struct kvf_file *parsed,
                             struct kvf_file **file_out)
{
    const struct kvf_storage_ops *ops = storage->config.ops;
    size_t state_at = align_to_line(sizeof *parsed);
    size_t name_bytes = parsed->name ? strlen(parsed->name) + 1 : 0;
    struct kvf_file *file = calloc(1, state_at + ops->file_bytes + name_bytes);
    if (!file)
        return FAIL_NO_MEMORY("a file");
    *file = *parsed;
    file->state = (char *)file + state_at;
    if (parsed->name)
        file->name = memcpy((char *)file->state + ops->file_bytes, parsed->name, name_bytes);
    kvf_status status = ops->file_open ? ops->file_open(storage->config.backend, file) : KVF_OK;
    if (status) {
        free(file);
        return KVF_FAIL(status, "%s: %s", file_label(parsed).text, kvf_last_error());
    }
    *file_out = file;
    return KVF_OK;
}

void storage_file_close(struct storage *storage, struct kvf_file *file)
{
    if (storage->config.ops->file_close)
        storage->config.ops->file_close(storage->config.backend, file);
    free(file);
}
