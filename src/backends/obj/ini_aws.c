/* AWS's own profile reader. It aborts if an allocation fails, so it gets an allocator that jumps
 * out of it instead. It holds no lock or descriptor meanwhile. */
#include "backends/obj/ini.h"

#include <aws/common/string.h>
#include <aws/sdkutils/aws_profile.h>
#include <setjmp.h>
#include <stdlib.h>

const bool has_aws_auth = true;

struct block {
    struct block *next;
    size_t bytes;
    max_align_t data[];
};

struct ini {
    struct aws_allocator allocator;
    struct block *blocks;
    jmp_buf out_of_memory;
    struct aws_profile_collection *collection;
};

static void *acquire(struct aws_allocator *allocator, size_t bytes)
{
    struct ini *ini = allocator->impl;
    struct block *block = malloc(sizeof *block + bytes);
    if (!block)
        longjmp(ini->out_of_memory, 1);
    block->next = ini->blocks;
    block->bytes = bytes;
    ini->blocks = block;
    return block->data;
}

/* All is wiped and freed together. */
static void release(struct aws_allocator *allocator, void *data)
{
    (void)allocator;
    (void)data;
}

void ini_close(struct ini *ini)
{
    while (ini && ini->blocks) {
        struct block *block = ini->blocks;
        ini->blocks = block->next;
        explicit_bzero(block->data, block->bytes);
        free(block);
    }
    free(ini);
}

static kvf_status parse(struct ini *ini, const char *text)
{
    if (setjmp(ini->out_of_memory))
        return FAIL_NO_MEMORY("an AWS profile");
    struct aws_byte_buf buffer = aws_byte_buf_from_c_str(text);
    ini->collection =
        aws_profile_collection_new_from_buffer(&ini->allocator, &buffer, AWS_PST_CONFIG);
    return ini->collection ? KVF_OK : KVF_ERR_INVALID;
}

kvf_status ini_open(const char *text, struct ini **ini_out)
{
    struct ini *ini = calloc(1, sizeof *ini);
    if (!ini)
        return FAIL_NO_MEMORY("an AWS profile");
    ini->allocator =
        (struct aws_allocator){.mem_acquire = acquire, .mem_release = release, .impl = ini};
    kvf_status status = parse(ini, text);
    if (status)
        ini_close(ini);
    else
        *ini_out = ini;
    return status;
}

static struct word find(struct ini *ini, struct ini_key key)
{
    struct aws_allocator *allocator = &ini->allocator;
    const struct aws_profile *section = aws_profile_collection_get_section(
        ini->collection,
        key.in_services ? AWS_PROFILE_SECTION_TYPE_SERVICES : AWS_PROFILE_SECTION_TYPE_PROFILE,
        aws_string_new_from_c_str(allocator, key.section));
    if (!section || !key.name)
        return (struct word){section ? "" : NULL, 0};
    const struct aws_profile_property *property =
        aws_profile_get_property(section, aws_string_new_from_c_str(allocator, key.name));
    const struct aws_string *value = property ? aws_profile_property_get_value(property) : NULL;
    if (property && key.nested_name)
        value = aws_profile_property_get_sub_property(
            property, aws_string_new_from_c_str(allocator, key.nested_name));
    return value ? (struct word){aws_string_c_str(value), (int)value->len} : (struct word){NULL, 0};
}

kvf_status ini_find(struct ini *ini, struct ini_key key, struct word *value_out)
{
    if (setjmp(ini->out_of_memory))
        return FAIL_NO_MEMORY("an AWS profile");
    *value_out = find(ini, key);
    return KVF_OK;
}
