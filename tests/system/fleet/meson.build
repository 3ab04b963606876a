library_folder = meson.project_source_root() / 'src'

fleet = executable(
  'test_fleet',
  'access.c',
  'fleet.c',
  'limits.c',
  'main.c',
  'recovery.c',
  'unauthenticated.c',
  library_folder / 'base/codec.c',
  kwargs: test_program,
)
foreach setup : ['shared_memory_no_threads', 'tcp4', 'spray_swift'] + (ucx_dep.found() ? ['ucx'] : [])
  test('fleet_' + setup.replace('_no_threads', ''), fleet, args: setup, suite: 'fleet',
       depends: plugins, timeout: 600)
endforeach

secret = executable(
  'test_secret',
  'test_secret.c',
  '../exchange/node.c',
  library_folder / 'sys/identity.c',
  library_folder / 'sys/crypto.c',
  library_folder / 'sys/secret.c',
  library_folder / 'base/codec.c',
  kwargs: test_program,
)
test('secret', secret, suite: 'fleet', timeout: 600)
