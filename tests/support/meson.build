test_deps = [kvferry_dep, dependency('cmocka'), dependency('dl')]
test_includes = [internal_includes, include_directories('..', '../unit', 'fake_cuda')]
support = static_library(
  'support',
  'testing.c',
  'pool.c',
  'setup.c',
  'stored.c',
  'target.c',
  'pair.c',
  'pci_hosts.c',
  'neighbours.c',
  include_directories: test_includes,
  dependencies: [test_deps, application_dep],
)
test_program = {'include_directories': test_includes, 'dependencies': test_deps, 'link_with': support}

fake_clock_dep = declare_dependency(
  link_whole: static_library('fake_clock', 'fake_clock.c', include_directories: test_includes),
  link_args: '-Wl,--export-dynamic',
)
fake_clock_program = test_program + {'dependencies': test_deps + [fake_clock_dep]}

# Each runs a command beside a real server.
seaweed_script = files('seaweed.py')
store_servers_script = files('store_servers.py')

if has_libfabric
  subdir('fake_efa')
endif
