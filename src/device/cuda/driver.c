#include "device/cuda/driver.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/dynlib.h"
#include "sys/fork.h"

#include <link.h>
#include <pthread.h>
#include <stdatomic.h>

#define LIBRARY "libcuda.so.1"

struct cuda_driver cuda;

DEFINE_PROCESS_MUTEX(lock);
static atomic_bool bound, initialised;

static const struct dynlib_symbol symbols[] = {
#define REQUIRED(ours, symbol, parameters) {#symbol, (void *)&cuda.ours, false},
#define OPTIONAL(ours, symbol, parameters) {#symbol, (void *)&cuda.ours, true},
    CUDA_REQUIRED_CALLS(REQUIRED) CUDA_OPTIONAL_CALLS(OPTIONAL)};

static kvf_status bind_calls(void *library)
{
    const char *missing = dynlib_bind(library, symbols, COUNT_OF(symbols));
    int version = 0;
    if (cuda.driver_version && cuda.driver_version(&version) == CUDA_OK &&
        version < OLDEST_CUDA_DRIVER)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "the CUDA driver is too old: it is %d.%d, and it takes %d.0",
                        version / 1000, version % 1000 / 10, OLDEST_CUDA_DRIVER / 1000);
    if (missing)
        return KVF_FAIL(KVF_ERR_BACKEND, "the CUDA driver is too old: it lacks %s", missing);
    /* A forward-compatibility package can offer calls that the kernel's driver cannot serve. */
    if (version < 13000)
        cuda.copy_batch_13 = NULL;
    if (version < 12080)
        cuda.copy_batch_12 = NULL;
    return KVF_OK;
}

static kvf_status bind_library(int flags)
{
    pthread_mutex_lock(&lock);
    kvf_status status = KVF_OK;
    if (!atomic_load(&bound)) {
        void *library = dynlib_open(LIBRARY, RTLD_NOW | flags);
        const char *why = library ? NULL : dlerror();
        status = library ? bind_calls(library)
                         : KVF_FAIL(KVF_ERR_BACKEND, "there is no CUDA driver: %s", why ? why : "");
        atomic_store(&bound, status == KVF_OK);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

kvf_status cuda_load(void)
{
    if (atomic_load(&initialised))
        return KVF_OK;
    kvf_status status = bind_library(0);
    if (!status)
        status = cuda_check(cuda.init(0), "start");
    atomic_store(&initialised, status == KVF_OK);
    return status;
}

static int count_loads(struct dl_phdr_info *library, size_t size, void *count_out)
{
    (void)size;
    *(unsigned long long *)count_out = library->dlpi_adds;
    return 1;
}

bool cuda_is_loaded(void)
{
    /* Looking searches the file system, so it is done only after something has been loaded. */
    static atomic_ullong loads_when_absent;
    unsigned long long loads = 0;
    if (atomic_load(&bound))
        return true;
    dl_iterate_phdr(count_loads, &loads);
    if (loads != atomic_load(&loads_when_absent) && bind_library(RTLD_NOLOAD) == KVF_OK)
        return true;
    atomic_store(&loads_when_absent, loads);
    return false;
}

kvf_status cuda_check(cuda_result result, const char *what)
{
    if (result == CUDA_OK)
        return KVF_OK;
    const char *name = NULL;
    const char *text = NULL;
    cuda.error_name(result, &name);
    cuda.error_text(result, &text);
    return KVF_FAIL(result == CUDA_OUT_OF_MEMORY ? KVF_ERR_NO_MEMORY : KVF_ERR_BACKEND,
                    "CUDA cannot %s: %s (%s)", what, text ? text : "unknown error",
                    name ? name : "no name");
}
