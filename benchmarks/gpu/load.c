#include "load.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"
#include "support.h"

enum {
    SIDE = 8192,
    FAKE_CUDA_SIDE = 256,
    STEPS = 200, /* few enough for the driver to queue without waiting */
};

/* cuBLAS's values. */
enum {
    NOT_TRANSPOSED = 0,
    TYPE_BF16 = 14,
    COMPUTE_FP32 = 68,
    DEFAULT_ALGORITHM = -1,
};

static struct {
    void *handle;
    int (*create)(void **);
    int (*destroy)(void *);
    int (*set_stream)(void *, cuda_stream);
    int (*multiply)(void *, int, int, int, int, int, const float *, cuda_address, int, int,
                    cuda_address, int, int, const float *, cuda_address, int, int, int, int);
} blas;

static size_t matrix_bytes;
static cuda_address matrices[3];
static cuda_stream stream;
static cuda_event started, ended;

static void require_blas(int status, const char *action)
{
    if (status != 0)
        fail("cannot %s: cuBLAS status %d", action, status);
}

static void find(void *library, const char *symbol, void *function)
{
    void *address = dlsym(library, symbol);
    if (!address)
        fail("cuBLAS has no %s", symbol);
    memcpy(function, (void *)&address, sizeof address);
}

static void open_cublas(const char *file)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        fail("cannot load cuBLAS: %s", dlerror());
    find(library, "cublasCreate_v2", (void *)&blas.create);
    find(library, "cublasDestroy_v2", (void *)&blas.destroy);
    find(library, "cublasSetStream_v2", (void *)&blas.set_stream);
    find(library, "cublasGemmEx", (void *)&blas.multiply);
    require_blas(blas.create(&blas.handle), "start cuBLAS");
    require_blas(blas.set_stream(blas.handle, stream), "give cuBLAS a stream");
}

/* Random signs and fractions, since a GPU multiplies zeros faster. */
static void create_matrices(void)
{
    unsigned short seed[3] = {1, 2, 3};
    uint16_t *values = allocate(matrix_bytes);
    for (size_t i = 0; i < matrix_bytes / sizeof *values; i++)
        values[i] = (uint16_t)((nrand48(seed) & 0x807f) | 0x3f00);
    for (int i = 0; i < 3; i++) {
        require_cuda(app.alloc(&matrices[i], matrix_bytes), "allocate a matrix");
        require_cuda(app.copy_to_device(matrices[i], values, matrix_bytes), "fill a matrix");
    }
    require_cuda(app.context_synchronize(), "fill a matrix");
    free(values);
}

void load_open(const char *cublas)
{
    size_t side = fake_cuda_is_loaded() ? FAKE_CUDA_SIDE : SIDE;
    matrix_bytes = side * side * sizeof(uint16_t);
    create_matrices();
    require_cuda(app.stream_create_plain(&stream, STREAM_NON_BLOCKING), "create a stream");
    require_cuda(app.event_create(&started, 0), "create an event");
    require_cuda(app.event_create(&ended, 0), "create an event");
    if (!fake_cuda_is_loaded())
        open_cublas(cublas);
}

void load_close(void)
{
    if (blas.handle)
        require_blas(blas.destroy(blas.handle), "stop cuBLAS");
    require_cuda(app.event_destroy(started), "destroy an event");
    require_cuda(app.event_destroy(ended), "destroy an event");
    require_cuda(app.stream_destroy(stream), "destroy a stream");
    for (int i = 0; i < 3; i++)
        require_cuda(app.free(matrices[i]), "free a matrix");
}

static void queue_step(void)
{
    static const float one = 1;
    static const float zero = 0;
    if (fake_cuda_is_loaded())
        require_cuda(app.fill_async(matrices[2], 0, matrix_bytes, stream), "fill a matrix");
    else
        require_blas(blas.multiply(blas.handle, NOT_TRANSPOSED, NOT_TRANSPOSED, SIDE, SIDE, SIDE,
                                   &one, matrices[0], TYPE_BF16, SIDE, matrices[1], TYPE_BF16, SIDE,
                                   &zero, matrices[2], TYPE_BF16, SIDE, COMPUTE_FP32,
                                   DEFAULT_ALGORITHM),
                     "multiply");
}

void load_start(void)
{
    require_cuda(app.event_record(started, stream), "record an event");
    for (int step = 0; step < STEPS; step++)
        queue_step();
    require_cuda(app.event_record(ended, stream), "record an event");
}

bool load_is_running(void)
{
    return app.event_query(ended) == CUDA_NOT_READY;
}

double load_finish(void)
{
    float milliseconds;
    require_cuda(app.event_synchronize(ended), "finish the multiplies");
    require_cuda(app.event_elapsed(&milliseconds, started, ended), "time the multiplies");
    return milliseconds / 1e3;
}
