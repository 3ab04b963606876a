gpu_groups = ['bad_input', 'contexts', 'gates', 'sharing', 'promises', 'resources']
gpu_sources = ['main.c', 'party.c', 'buffer.c', 'ucx_ipc.c']
foreach group : gpu_groups
  gpu_sources += group + '.c'
endforeach

# `make test-gpu` runs it on the real driver, where it skips the tests that need the stand-in.
test_gpu = executable(
  'test_gpu', gpu_sources,
  include_directories: test_includes,
  dependencies: [test_deps, application_dep, dependency('threads')],
  link_with: support,
)
foreach group : gpu_groups + (ucx_dep.found() ? ['ucx_ipc'] : [])
  test(
    'gpu_' + group, test_gpu,
    args: group,
    suite: 'gpu',
    env: {'LD_LIBRARY_PATH': standin_with_nvml_dirs},
    depends: [plugins, standin, standin_nvml],
    timeout: 900,
  )
endforeach
