executable(
  'limits', 'limits.c', '../src/memory/copy.c',
  include_directories: internal_includes,
  dependencies: dependency('threads'),
)
