fake_cuda_lanes = static_library(
  'fake_cuda_lanes', 'driver/lanes.c',
  c_args: ['-O2', '-fno-sanitize=all'],
  include_directories: internal_includes,
  gnu_symbol_visibility: 'hidden',
)

# libcuda.so.1, for a test that has fake_cuda_dir in LD_LIBRARY_PATH. It is never installed.
fake_cuda = shared_library(
  'cuda',
  'driver/capture.c',
  'driver/context.c',
  'driver/control.c',
  'driver/copy.c',
  'driver/errors.c',
  'driver/launch.c',
  'driver/memory.c',
  'driver/physical.c',
  'driver/queue.c',
  'driver/space.c',
  'driver/stream.c',
  'driver/ucx.c',
  'driver/virtual.c',
  include_directories: internal_includes,
  dependencies: dependency('threads'),
  link_with: fake_cuda_lanes,
  # Its threads outlive dlclose().
  link_args: ['-Wl,-z,nodelete', '-Wl,-Bsymbolic'],
  gnu_symbol_visibility: 'hidden',
  soversion: 1,
)
fake_cuda_dir = meson.current_build_dir()

subdir('nvml')

shared_module(
  'dma_buf', 'verbs/dma_buf.c',
  dependencies: [dependency('libibverbs').partial_dependency(compile_args: true), dependency('dl')],
  name_prefix: '',
)

# application.h and control.h, on whichever driver is found at run time.
application_dep = declare_dependency(
  link_with: static_library('application', 'application.c', include_directories: internal_includes),
  include_directories: [internal_includes, include_directories('.')],
  dependencies: dependency('dl'),
)

fake_cufile = shared_library(
  'cufile', 'cufile/cufile.c',
  dependencies: [application_dep, dependency('threads')],
  link_args: '-Wl,--exclude-libs,ALL',
  gnu_symbol_visibility: 'hidden',
  soversion: 0,
)

test_kernel = executable(
  'test_kernel', 'test_kernel.c', kernel_sources,
  include_directories: internal_includes,
  dependencies: dependency('cmocka'),
)
test('kernel', test_kernel, suite: 'fake_cuda', timeout: 600)

test_fake_cuda = executable(
  'test_fake_cuda', 'test_fake_cuda.c', kernel_sources,
  dependencies: [application_dep, dependency('cmocka'), dependency('threads')],
)
test(
  'fake_cuda', test_fake_cuda,
  suite: 'fake_cuda',
  env: {'LD_LIBRARY_PATH': fake_cuda_dir},
  depends: fake_cuda,
  timeout: 600,
)
