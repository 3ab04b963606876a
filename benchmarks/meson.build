# The library's own objects, for its copy loops, which it does not export.
executable(
  'limits', 'speed/limits.c', 'speed/limit_ways.c',
  objects: kvferry.extract_all_objects(recursive: true),
  include_directories: internal_includes,
  dependencies: system_deps,
)
executable(
  'posting', 'speed/posting.c',
  include_directories: internal_includes,
  dependencies: kvferry_dep,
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
# Python loads the stand-in too, which it cannot do with a sanitized one.
if ucx_dep.found() and 'address' not in get_option('b_sanitize')
  test(
    'gpu_benchmarks', find_program('python3'),
    args: [files('gpu_marks.py'), gpu_transfer],
    env: {'LD_LIBRARY_PATH': standin_dir},
    suite: 'benchmarks',
    depends: [standin, plugins],
    timeout: 600,
  )
endif

executable('storage_limits', 'storage_limits.c', dependencies: dependency('threads'))
