/* Lists the RDMA devices, and tells which of them the settings name. */
#include "backends/spray/wire/verbs/verbs.h"

#include "base/text.h"

#include <stdlib.h>

static int by_name(const void *a, const void *b)
{
    return strverscmp((*(struct ibv_device *const *)a)->name,
                      (*(struct ibv_device *const *)b)->name);
}

/* A word is a device's place in libibverbs's own list, or else its whole name. */
static struct ibv_device *find_device(struct ibv_device **all, size_t count, struct word word)
{
    char *end;
    unsigned long index = strtoul(word.text, &end, 10);
    if (end == word.text + word.length && index < count)
        return all[index];
    for (size_t i = 0; i < count; i++) {
        if (strlen(all[i]->name) == (size_t)word.length &&
            memcmp(all[i]->name, word.text, (size_t)word.length) == 0)
            return all[i];
    }
    return NULL;
}

/* Keeps the devices that UCCL_P2P_RDMA_DEV names, in its order. Returns false if there is none. */
static bool keep_forced(struct ibv_device **all, size_t count, const char *list)
{
    struct ibv_device *kept[MAX_NICS + 1];
    size_t kept_count = 0;
    for (struct word word; kept_count < COUNT_OF(kept) && next_word(&list, ',', &word);) {
        struct ibv_device *device = find_device(all, count, word);
        size_t at = 0;
        while (at < kept_count && kept[at] != device)
            at++;
        if (!device)
            kvf_log(KVF_LOG_WARN,
                    "UCCL_P2P_RDMA_DEV has '%.*s', which is no RDMA device's name or index",
                    word.length, word.text);
        else if (at == kept_count)
            kept[kept_count++] = device;
    }
    if (!kept_count) {
        kvf_log(KVF_LOG_WARN, "UCCL_P2P_RDMA_DEV names no device, so SPRAY chooses among all");
        return false;
    }
    for (size_t i = 0; i < count; i++)
        all[i] = i < kept_count ? kept[i] : NULL;
    return true;
}

kvf_status devices_list(const char *forced, struct device_list *list)
{
    int count = 0;
    *list = (struct device_list){.original = ibv.get_device_list(&count)};
    size_t known = list->original ? (size_t)count : 0;
    list->devices = (struct ibv_device **)calloc(known + 1, sizeof(struct ibv_device *));
    if (!list->devices) {
        devices_free(list);
        return FAIL_NO_MEMORY("the RDMA NICs");
    }
    for (size_t i = 0; i < known; i++)
        list->devices[i] = list->original[i];
    list->is_forced = forced && keep_forced(list->devices, known, forced);
    /* So that two hosts of one kind pair their NICs rail by rail. */
    if (!list->is_forced)
        qsort((void *)list->devices, known, sizeof(struct ibv_device *), by_name);
    return KVF_OK;
}

void devices_free(struct device_list *list)
{
    if (list->original)
        ibv.free_device_list(list->original);
    free((void *)list->devices);
}

void devices_write_names(struct writer *lines)
{
    struct device_list list;
    if (verbs_load() != KVF_OK || devices_list(NULL, &list) != KVF_OK)
        return;
    for (struct ibv_device **device = list.devices; *device; device++) {
        write_raw(lines, (*device)->name, strlen((*device)->name));
        write_raw(lines, " RDMA\n", strlen(" RDMA\n"));
    }
    devices_free(&list);
}

bool port_passes(const char *filter, const char *name, unsigned port)
{
    bool excludes = *filter == '^';
    filter += excludes;
    bool exact = *filter == '=';
    filter += exact;
    bool any = false;
    for (struct word word; next_word(&filter, ',', &word); any = true) {
        const char *colon = memchr(word.text, ':', (size_t)word.length);
        size_t length = colon ? (size_t)(colon - word.text) : (size_t)word.length;
        if (strncmp(name, word.text, length) == 0 && (!exact || !name[length]) &&
            (!colon || strtoul(colon + 1, NULL, 10) == port))
            return !excludes;
    }
    return excludes || !any;
}
