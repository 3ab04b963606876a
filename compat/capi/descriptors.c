/* NIXL's three kinds of descriptor list are one here. Of what the other two add to a transfer
 * list, a path or key is kept for storage; a peer's name would serve only memory views. */
#include "failure.h"
#include "handles.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Lists are indexed with int. */
#define MAX_DESCRIPTORS INT_MAX

static const char *const type_names[] = {"DRAM", "VRAM", "BLOCK", "OBJECT", "FILE", "UNKNOWN"};

static capi_status check_type(const char *call, capi_mem_type type)
{
    if ((unsigned)type > CAPI_UNKNOWN_MEMORY)
        return FAIL_IN(call, CAPI_INVALID, "%d is no memory type", (int)type);
    return CAPI_OK;
}

capi_status nixl_capi_mem_type_to_string(capi_mem_type type, const char **name_out)
{
    REQUIRE(name_out);
    capi_status status = check_type(__func__, type);
    if (!status)
        *name_out = type_names[type];
    return status;
}

static capi_status create(const char *call, capi_mem_type type, struct capi_descs **list_out)
{
    REQUIRE_IN(call, list_out);
    capi_status status = check_type(call, type);
    if (status)
        return status;
    struct capi_descs *list = malloc(sizeof *list);
    if (!list)
        return NO_MEMORY_IN(call);
    *list = (struct capi_descs){.type = (kvf_mem_type)type};
    *list_out = list;
    return CAPI_OK;
}

/* The caller has reserved room for the names. */
static void resize_names(struct capi_descs *list, size_t count)
{
    while (list->names.count > count)
        free(list->names.items[--list->names.count]);
    while (list->names.count < count)
        list->names.items[list->names.count++] = NULL;
}

static capi_status destroy(const char *call, struct capi_descs *list)
{
    REQUIRE_IN(call, list);
    resize_names(list, 0);
    free((void *)list->names.items);
    free(list->descs.items);
    free(list);
    return CAPI_OK;
}

static capi_status resize(const char *call, struct capi_descs *list, size_t count)
{
    REQUIRE_IN(call, list);
    if (count > MAX_DESCRIPTORS)
        return FAIL_IN(call, CAPI_FAILED, "%zu descriptors are over the limit of %d", count,
                       MAX_DESCRIPTORS);
    bool has_names = list->type > KVF_MEM_VRAM;
    if (!RESERVE(list->descs, count) || (has_names && !RESERVE(list->names, count)))
        return NO_MEMORY_IN(call);
    resize_names(list, has_names ? count : 0);
    for (size_t i = list->descs.count; i < count; i++)
        list->descs.items[i] = (struct kvf_desc){0};
    list->descs.count = count;
    return CAPI_OK;
}

static capi_status add(const char *call, struct capi_descs *list, struct kvf_desc desc)
{
    REQUIRE_IN(call, list);
    capi_status status = resize(call, list, list->descs.count + 1);
    if (!status)
        list->descs.items[list->descs.count - 1] = desc;
    return status;
}

static capi_status remove_at(const char *call, struct capi_descs *list, int index)
{
    REQUIRE_IN(call, list);
    if (index < 0 || (size_t)index >= list->descs.count)
        return FAIL_IN(call, CAPI_FAILED, "index %d is outside a list of %zu", index,
                       list->descs.count);
    struct kvf_desc *gap = &list->descs.items[index];
    list->descs.count--;
    memmove(gap, gap + 1, (list->descs.count - (size_t)index) * sizeof *gap);
    if (list->names.count) {
        char **name = &list->names.items[index];
        free(*name);
        memmove((void *)name, (void *)(name + 1),
                (--list->names.count - (size_t)index) * sizeof *name);
    }
    return CAPI_OK;
}

/* NIXL's wrapper makes a trimmed copy and drops it, so the list stays as it is. */
static capi_status trim(const char *call, const struct capi_descs *list)
{
    REQUIRE_IN(call, list);
    return CAPI_OK;
}

static capi_status get_type(const char *call, const struct capi_descs *list,
                            capi_mem_type *type_out)
{
    REQUIRE_IN(call, list, type_out);
    *type_out = (capi_mem_type)list->type;
    return CAPI_OK;
}

static capi_status get_count(const char *call, const struct capi_descs *list, size_t *count_out)
{
    REQUIRE_IN(call, list, count_out);
    *count_out = list->descs.count;
    return CAPI_OK;
}

static capi_status is_empty(const char *call, const struct capi_descs *list, bool *empty_out)
{
    REQUIRE_IN(call, list, empty_out);
    *empty_out = !list->descs.count;
    return CAPI_OK;
}

static capi_status print(const char *call, const struct capi_descs *list)
{
    REQUIRE_IN(call, list);
    printf("%s descriptors: %zu\n", type_names[list->type], list->descs.count);
    for (size_t i = 0; i < list->descs.count; i++) {
        const struct kvf_desc *desc = &list->descs.items[i];
        printf("  address 0x%" PRIx64 ", length %" PRIu64 ", device %" PRIu64 "\n", desc->address,
               desc->length, desc->device);
    }
    fflush(stdout);
    return CAPI_OK;
}

/* ---- Transfer lists ---- */

capi_status nixl_capi_create_xfer_dlist(capi_mem_type type, struct capi_descs **list_out)
{
    return create(__func__, type, list_out);
}

capi_status nixl_capi_destroy_xfer_dlist(struct capi_descs *list)
{
    return destroy(__func__, list);
}

capi_status nixl_capi_xfer_dlist_add_desc(struct capi_descs *list, uintptr_t address, size_t length,
                                          uint64_t device)
{
    return add(__func__, list, (struct kvf_desc){address, length, device});
}

capi_status nixl_capi_xfer_dlist_rem_desc(struct capi_descs *list, int index)
{
    return remove_at(__func__, list, index);
}

capi_status nixl_capi_xfer_dlist_resize(struct capi_descs *list, size_t count)
{
    return resize(__func__, list, count);
}

capi_status nixl_capi_xfer_dlist_clear(struct capi_descs *list)
{
    return resize(__func__, list, 0);
}

capi_status nixl_capi_xfer_dlist_trim(struct capi_descs *list)
{
    return trim(__func__, list);
}

capi_status nixl_capi_xfer_dlist_get_type(const struct capi_descs *list, capi_mem_type *type_out)
{
    return get_type(__func__, list, type_out);
}

capi_status nixl_capi_xfer_dlist_desc_count(const struct capi_descs *list, size_t *count_out)
{
    return get_count(__func__, list, count_out);
}

capi_status nixl_capi_xfer_dlist_len(const struct capi_descs *list, size_t *count_out)
{
    return get_count(__func__, list, count_out);
}

capi_status nixl_capi_xfer_dlist_is_empty(const struct capi_descs *list, bool *empty_out)
{
    return is_empty(__func__, list, empty_out);
}

capi_status nixl_capi_xfer_dlist_print(const struct capi_descs *list)
{
    return print(__func__, list);
}

/* ---- Registration lists ---- */

capi_status nixl_capi_create_reg_dlist(capi_mem_type type, struct capi_descs **list_out)
{
    return create(__func__, type, list_out);
}

capi_status nixl_capi_destroy_reg_dlist(struct capi_descs *list)
{
    return destroy(__func__, list);
}

capi_status nixl_capi_reg_dlist_add_desc(struct capi_descs *list, uintptr_t address, size_t length,
                                         uint64_t device, const void *meta, size_t meta_length)
{
    REQUIRE(list);
    char *name = NULL;
    if (meta && meta_length && list->type > KVF_MEM_VRAM) {
        /* A C caller may have counted the terminator. */
        if (memchr(meta, 0, meta_length - 1))
            return FAIL(CAPI_INVALID, "the metadata has a NUL, which no path or key can");
        name = strndup(meta, meta_length);
        if (!name)
            return NO_MEMORY();
    }
    capi_status status = add(__func__, list, (struct kvf_desc){address, length, device});
    if (!status && name)
        list->names.items[list->names.count - 1] = name;
    else
        free(name);
    return status;
}

capi_status nixl_capi_reg_dlist_rem_desc(struct capi_descs *list, int index)
{
    return remove_at(__func__, list, index);
}

capi_status nixl_capi_reg_dlist_resize(struct capi_descs *list, size_t count)
{
    return resize(__func__, list, count);
}

capi_status nixl_capi_reg_dlist_clear(struct capi_descs *list)
{
    return resize(__func__, list, 0);
}

capi_status nixl_capi_reg_dlist_trim(struct capi_descs *list)
{
    return trim(__func__, list);
}

capi_status nixl_capi_reg_dlist_get_type(const struct capi_descs *list, capi_mem_type *type_out)
{
    return get_type(__func__, list, type_out);
}

capi_status nixl_capi_reg_dlist_desc_count(const struct capi_descs *list, size_t *count_out)
{
    return get_count(__func__, list, count_out);
}

capi_status nixl_capi_reg_dlist_is_empty(const struct capi_descs *list, bool *empty_out)
{
    return is_empty(__func__, list, empty_out);
}

capi_status nixl_capi_reg_dlist_print(const struct capi_descs *list)
{
    return print(__func__, list);
}

/* ---- Remote lists ---- */

capi_status nixl_capi_create_remote_dlist(capi_mem_type type, struct capi_descs **list_out)
{
    return create(__func__, type, list_out);
}

capi_status nixl_capi_destroy_remote_dlist(struct capi_descs *list)
{
    return destroy(__func__, list);
}

capi_status nixl_capi_remote_dlist_add_desc(struct capi_descs *list, uintptr_t address,
                                            size_t length, uint64_t device, const char *peer)
{
    (void)peer;
    return add(__func__, list, (struct kvf_desc){address, length, device});
}
