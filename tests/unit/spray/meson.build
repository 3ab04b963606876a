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

# With the library's own objects, so that the linker can replace its NICs and its clock.
foreach name, wrapped : {'nics': '--wrap=udp_send', 'hosts': '--wrap=nics_register,--wrap=pci_locate_memory'}
  program = executable(
    'test_spray_' + name, 'test_spray_@0@.c'.format(name), 'nic_agents.c',
    '../../fuzz/fake_nics.c', '../../fuzz/tamper.c',
    objects: kvferry.extract_all_objects(recursive: true),
    include_directories: test_includes,
    dependencies: [system_deps, spray_headers, dependency('cmocka')],
    link_with: support,
    link_args: '-Wl,--wrap=clock_gettime,--wrap=verbs_load,--wrap=verbs_may_lock,' + wrapped,
  )
  test('spray_' + name, program, suite: 'spray', timeout: 600)
endforeach

# A copy of the table of wires with one more row. The archive's own table yields to it.
wire_table = custom_target(
  input: meson.project_source_root() / 'src/backends/spray/wire/table.c',
  output: 'wire_table.c',
  command: ['sed', 's/^#define WIRES(ROW)/& ROW("unix", unix_wire)/', '@INPUT@'],
  capture: true,
)
wire = executable(
  'test_spray_wire', 'test_spray_wire.c', 'unix_wire.c', wire_table, '../../support/testing.c',
  include_directories: test_includes,
  dependencies: [system_deps, dependency('cmocka'), application_dep],
  link_with: library_archive,
)
test('spray_wire', wire, suite: 'spray', timeout: 600)

efa = executable(
  'test_spray_efa', 'test_spray_efa.c', 'fake_efa.c', '../../support/testing.c',
  objects: kvferry.extract_all_objects(recursive: true),
  include_directories: test_includes,
  dependencies: [system_deps, libfabric_headers, dependency('cmocka'), application_dep],
  link_args: '-Wl,--wrap=libfabric_load,--wrap=udp_send',
)
test('spray_efa', efa, suite: 'spray', timeout: 600)
