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

/* Adds the devices that UCCL_P2P_RDMA_DEV names, in its order. */
static void add_forced(struct device_list *list, size_t known, const char *forced)
{
    for (struct word word; list->count < known && next_word(&forced, ',', &word);) {
        struct ibv_device *device = find_device(list->original, known, word);
        size_t at = 0;
        while (at < list->count && list->devices[at] != device)
            at++;
        if (!device)
            kvf_log(KVF_LOG_WARN,
                    "UCCL_P2P_RDMA_DEV has '%.*s', which is no RDMA device's name or index",
                    word.length, word.text);
        else if (at == list->count)
            list->devices[list->count++] = device;
    }
    list->is_forced = list->count;
    if (!list->is_forced)
        kvf_log(KVF_LOG_WARN, "UCCL_P2P_RDMA_DEV names no device, so SPRAY chooses among all");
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
    if (forced)
        add_forced(list, known, forced);
    if (list->is_forced)
        return KVF_OK;
    for (; list->count < known; list->count++)
        list->devices[list->count] = list->original[list->count];
    /* So that two hosts of one kind pair their NICs rail by rail. */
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
    for (size_t i = 0; i < list.count; i++) {
        write_raw(lines, list.devices[i]->name, strlen(list.devices[i]->name));
        write_raw(lines, " RDMA\n", strlen(" RDMA\n"));
    }
    devices_free(&list);
}
