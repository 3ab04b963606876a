executable(
  'limits', 'limits.c', '../src/memory/copy.c',
  include_directories: internal_includes,
  dependencies: dependency('threads'),
)

gpu_transfer = executable(
  'gpu_transfer',
  'gpu/load.c',
  'gpu/main.c',
  'gpu/pair.c',
  'gpu/pool.c',
  'gpu/support.c',
  'gpu/yardstick.c',
  dependencies: [kvferry_dep, application_dep],
)
if ucx_dep.found()
  test(
    'gpu_benchmarks', find_program('python3'),
    args: [files('gpu_marks.py'), gpu_transfer],
    env: {'LD_LIBRARY_PATH': standin_dir},
    depends: [standin, plugins],
    timeout: 600,
  )
endif
