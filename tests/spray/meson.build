simulator = static_library(
  'simulator', 'network.c', 'simulation.c', 'flow.c', spray_engine_sources,
  include_directories: test_includes,
  dependencies: test_deps,
)
foreach name : ['engine', 'control']
  program = executable(
    'test_spray_' + name, 'test_spray_@0@.c'.format(name),
    include_directories: test_includes,
    dependencies: test_deps,
    link_with: [simulator, support],
  )
  test('spray_' + name, program, suite: 'spray', timeout: 600)
endforeach
