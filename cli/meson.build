bench_json_dep = dependency('jansson', required: false)

subdir('bench')
subdir('doctor')
subdir('parts')

executable(
  'kvferry',
  'main.c',
  'fail.c',
  'gpu.c',
  'info.c',
  'parts/parts.c',
  doctor_sources,
  bench_sources,
  c_args: '-DUNBUILT_PARTS=' + unbuilt_parts,
  include_directories: internal_includes,  # for the headers that check_includes.py allows
  dependencies: [kvferry_dep, dependency('dl'), dependency('threads')],
  install: true,
  install_dir: program_dir,
  install_rpath: program_rpath,
)

# A module of its own, so that the command starts without jansson.
if bench_json_dep.found()
  shared_module(
    'kvferry_bench_json', bench_json_sources,
    include_directories: public_includes,
    dependencies: bench_json_dep,
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
  )
endif
