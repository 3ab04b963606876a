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

# With the library's own objects, so that the linker can replace its cards and its clock.
cards = executable(
  'test_spray_cards', 'test_spray_cards.c', '../fuzz/cards.c', '../fuzz/tamper.c',
  objects: kvferry.extract_all_objects(recursive: true),
  include_directories: test_includes,
  dependencies: [system_deps, spray_headers, dependency('cmocka')],
  link_with: support,
  link_args: '-Wl,--wrap=clock_gettime,--wrap=udp_send,--wrap=verbs_load,--wrap=verbs_may_lock',
)
test('spray_cards', cards, suite: 'spray', timeout: 600)

# `make test-rdma` runs this one in its guest.
executable('test_spray_verbs', 'test_spray_verbs.c', kwargs: test_program)

# With loss, and each on a loopback of another MTU.
lossy = find_program('lossy.sh')
foreach name, mtu : {'swift': '9000', 'timely': '1500', 'eqds': '9000', 'no_threads': '65536'}
  test(
    'spray_' + name, lossy,
    args: [mtu, conformance, 'spray_' + name],
    suite: ['conformance', 'spray'],
    depends: plugins,
    timeout: 600,
  )
endforeach
test('spray_same_host', conformance, args: 'spray_same_host', suite: ['conformance', 'spray'], timeout: 600)
test(
  'spray_vram', conformance,
  args: ['spray_swift', '--memory', 'vram-vram'],
  suite: ['gpu_conformance', 'spray'],
  env: {'LD_LIBRARY_PATH': standin_dir},
  depends: standin,
  timeout: 600,
)
