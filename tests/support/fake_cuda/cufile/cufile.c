/* A fake libcufile.so.0, over the fake driver. It aborts where a caller breaks cuFile's
 * rules, and ends a batch's operations late, backwards and a few at a time.
 *
 * FAKE_CUFILE lists what it lacks: driver, nvidia_fs, files, memory, batches, room (for half
 * of a batch), answers (to every other question about one), speech (to answer any) or rights (to
 * move anything). */
#include "application.h"
#include "base/list.h"
#include "exports.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_IN_BATCH 128
#define ENDED_AT_ONCE 50
#define RULE(condition) ((condition) ? (void)0 : broken(#condition))

/* A file by its descriptor, or memory by its address. */
struct known {
    struct list node;
    uintptr_t name;
    size_t length;
};

struct cufile_batch {
    unsigned capacity, waiting, questions;
    struct gds_operation operations[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list files, memories;

__attribute__((constructor)) static void start_lists(void)
{
    list_init(&files);
    list_init(&memories);
}

static _Noreturn void broken(const char *rule)
{
    fprintf(stderr, "the cuFile fake needs: %s\n", rule);
    abort();
}

static bool lacks(const char *what)
{
    const char *lacking = getenv("FAKE_CUFILE");
    return lacking && strstr(lacking, what);
}

static struct gds_result result_of(unsigned code)
{
    return (struct gds_result){code, 0};
}

static struct known *find(struct list *list, uintptr_t name)
{
    struct known *found = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (node, list) {
        if (CONTAINER_OF(node, struct known, node)->name == name)
            found = CONTAINER_OF(node, struct known, node);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static struct known *add(struct list *list, uintptr_t name, size_t length)
{
    struct known *known = malloc(sizeof *known);
    RULE(known);
    *known = (struct known){.name = name, .length = length};
    pthread_mutex_lock(&lock);
    list_append(list, &known->node);
    pthread_mutex_unlock(&lock);
    return known;
}

static void forget(struct known *known)
{
    RULE(known);
    pthread_mutex_lock(&lock);
    list_remove(&known->node);
    pthread_mutex_unlock(&lock);
    free(known);
}

static bool has_context(void)
{
    cuda_context context = NULL;
    return app.context_current(&context) == CUDA_OK && context;
}

struct gds_result cuFileDriverOpen(void)
{
    return result_of(lacks("driver") || application_load() ? GDS_NO_DRIVER : GDS_OK);
}

struct gds_result cuFileDriverGetProperties(struct gds_properties *properties)
{
    *properties = (struct gds_properties){.driver_major = lacks("nvidia_fs") ? 0 : 2};
    return result_of(GDS_OK);
}

struct gds_result cuFileHandleRegister(void **handle_out, struct gds_file_descriptor *descriptor)
{
    RULE(descriptor->type == GDS_BY_DESCRIPTOR && !descriptor->operations);
    if (lacks("files"))
        return result_of(GDS_BAD_FILE);
    if (find(&files, (uintptr_t)descriptor->handle.fd))
        return result_of(GDS_FILE_KNOWN);
    *handle_out = add(&files, (uintptr_t)descriptor->handle.fd, 0);
    return result_of(GDS_OK);
}

void cuFileHandleDeregister(void *handle)
{
    forget(handle);
}

struct gds_result cuFileBufRegister(const void *base, size_t length, int flags)
{
    RULE(!flags);
    if (!has_context())
        return result_of(GDS_BAD_POINTER);
    if (lacks("memory"))
        return result_of(GDS_TOO_MUCH_PINNED);
    if (find(&memories, (uintptr_t)base))
        return result_of(GDS_MEMORY_KNOWN);
    add(&memories, (uintptr_t)base, length);
    return result_of(GDS_OK);
}

struct gds_result cuFileBufDeregister(const void *base)
{
    forget(find(&memories, (uintptr_t)base));
    return result_of(GDS_OK);
}

static ssize_t move(const struct gds_operation *operation)
{
    const struct known *memory = find(&memories, (uintptr_t)operation->base);
    RULE(memory && (size_t)operation->memory_offset + operation->length <= memory->length);
    RULE(has_context());
    if (lacks("rights")) {
        errno = GDS_BAD_OPEN_FLAG;
        return -1;
    }
    int fd = (int)((const struct known *)operation->file)->name;
    cuda_address address = memory->name + (size_t)operation->memory_offset;
    void *buffer = NULL;
    RULE(posix_memalign(&buffer, 4096, operation->length) == 0);
    ssize_t moved;
    if (operation->opcode == GDS_WRITE) {
        RULE(app.copy_to_host(buffer, address, operation->length) == CUDA_OK);
        moved = pwrite(fd, buffer, operation->length, operation->file_offset);
    } else {
        moved = pread(fd, buffer, operation->length, operation->file_offset);
        RULE(moved <= 0 || (app.copy_to_device(address, buffer, (size_t)moved) == CUDA_OK &&
                            app.stream_synchronize(LEGACY_STREAM) == CUDA_OK));
    }
    free(buffer);
    return moved;
}

ssize_t cuFileRead(void *file, void *base, size_t length, off_t file_offset, off_t memory_offset)
{
    return move(&(struct gds_operation){GDS_BATCH_MODE, base, file_offset, memory_offset, length,
                                        file, GDS_READ, NULL});
}

ssize_t cuFileWrite(void *file, const void *base, size_t length, off_t file_offset,
                    off_t memory_offset)
{
    return move(&(struct gds_operation){GDS_BATCH_MODE, (void *)base, file_offset, memory_offset,
                                        length, file, GDS_WRITE, NULL});
}

struct gds_result cuFileBatchIOSetUp(void **batch_out, unsigned capacity)
{
    if (lacks("batches") || capacity > MAX_IN_BATCH)
        return result_of(GDS_INVALID);
    struct cufile_batch *batch = calloc(1, sizeof *batch + capacity * sizeof *batch->operations);
    RULE(batch);
    batch->capacity = capacity;
    *batch_out = batch;
    return result_of(GDS_OK);
}

struct gds_result cuFileBatchIOSubmit(void *handle, unsigned count,
                                      struct gds_operation *operations, unsigned flags)
{
    struct cufile_batch *batch = handle;
    RULE(!flags && count && batch->waiting + count <= batch->capacity);
    for (unsigned i = 0; i < count; i++) {
        if (lacks("room") && i == count / 2)
            return result_of(GDS_INVALID);
        RULE(operations[i].mode == GDS_BATCH_MODE);
        batch->operations[batch->waiting++] = operations[i];
    }
    return result_of(GDS_OK);
}

struct gds_result cuFileBatchIOGetStatus(void *handle, unsigned least, unsigned *count,
                                         struct gds_event *events, struct timespec *timeout)
{
    struct cufile_batch *batch = handle;
    RULE(least <= *count && (least <= batch->waiting || lacks("room")) && timeout);
    if (lacks("speech") || (lacks("answers") && ++batch->questions % 2))
        return result_of(GDS_INVALID);
    *count = (unsigned)min_u64(min_u64(*count, batch->waiting), ENDED_AT_ONCE);
    for (unsigned i = 0; i < *count; i++) {
        const struct gds_operation *operation = &batch->operations[--batch->waiting];
        ssize_t moved = move(operation);
        events[i] = (struct gds_event){operation->cookie, moved < 0 ? GDS_FAILED : GDS_COMPLETE,
                                       (size_t)(moved < 0 ? -errno : moved)};
    }
    return result_of(GDS_OK);
}

/* It always comes too late, as it may. */
struct gds_result cuFileBatchIOCancel(void *handle)
{
    RULE(handle);
    return result_of(GDS_OK);
}

void cuFileBatchIODestroy(void *handle)
{
    RULE(!((struct cufile_batch *)handle)->waiting);
    free(handle);
}
