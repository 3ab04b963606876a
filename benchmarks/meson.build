# The library's own objects, for its copy loops, which it does not export.
executable(
  'limits', 'speed/limits.c', 'speed/limit_methods.c',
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
  'gpu/baseline.c',
  'gpu/load.c',
  'gpu/main.c',
  'gpu/pair.c',
  'gpu/pool.c',
  'gpu/support.c',
  dependencies: [kvferry_dep, application_dep],
)
# Python loads the fake driver too, which it cannot do with a sanitized one.
if ucx_dep.found() and 'address' not in get_option('b_sanitize')
  test(
    'gpu_benchmarks', find_program('python3'),
    args: [
      '-m', 'benchmarks', 'gpu',
      '--programs', meson.current_build_dir(),
      '--results', meson.current_build_dir() / 'gpu.json',
    ],
    workdir: meson.project_source_root(),
    env: {'LD_LIBRARY_PATH': fake_cuda_dir},
    suite: 'benchmarks',
    depends: [gpu_transfer, fake_cuda, plugins],
    timeout: 600,
  )
endif

executable('storage_limits', 'storage/limits.c', dependencies: dependency('threads'))
