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
executable('storage_limits', 'storage/limits.c', dependencies: dependency('threads'))
executable('delay_line', 'fabric/delay_line.c')
executable(
  'libfabric_limits', 'speed/limits.c', 'libfabric/limit_methods.c',
  include_directories: internal_includes,
  dependencies: [dependency('threads'), cc.find_library('fabric')],
)
