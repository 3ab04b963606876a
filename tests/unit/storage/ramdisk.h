/* A storage driver whose files are in memory. The test program defines the hooks. */
#ifndef KVF_TESTS_RAMDISK_H
#define KVF_TESTS_RAMDISK_H

#include <kvferry/storage.h>

#define RAMDISK_FILE_BYTES ((size_t)32 << 20)

/* May change the tables before the library reads them. */
KVF_API void ramdisk_on_load(struct kvf_backend_ops *backend, struct kvf_storage_ops *storage);
KVF_API void ramdisk_on_describe(struct kvf_storage_traits *traits);
KVF_API void ramdisk_on_open(struct kvf_file *file);
/* Called before each batch. Returns whether to move it. */
KVF_API bool ramdisk_on_batch(const struct kvf_batch *batch);

#endif
