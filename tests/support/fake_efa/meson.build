efa_host_source = files('host.c')

# libfabric.so.1, for a test that has it in LD_LIBRARY_PATH. It is never installed.
fake_efa = shared_library(
  'fabric', 'endpoint.c', 'fabric.c', 'memory.c', 'transfer.c', efa_host_source,
  include_directories: internal_includes,
  dependencies: dependency('threads'),
  gnu_symbol_visibility: 'hidden',
  soversion: 1,
)

on_p5 = executable('on_p5', 'on_p5.c', kwargs: test_program)
on_fake_efa = {
  'suite': 'efa',
  'env': {'LD_LIBRARY_PATH': [meson.current_build_dir(), fake_cuda_dir]},
  'depends': [plugins, fake_efa, fake_cuda],
  'timeout': 600,
}
