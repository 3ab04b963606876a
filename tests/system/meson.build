subdir('capi')
subdir('chaos')
subdir('exchange')
subdir('fleet')
subdir('gpu')
subdir('hip')
subdir('starvation')

foreach name : ['tcp', 'tcp_in_place', 'tcp_zerocopy'] + (ucx_dep.found() ? ['ucx_overrides'] : [])
  test(name, executable('test_' + name, 'test_@0@.c'.format(name), kwargs: test_program),
       depends: plugins, timeout: 600)
endforeach

test(
  'fork', executable('test_fork', 'test_fork.c', kwargs: test_program),
  args: ['shared_memory_no_threads', 'tcp4', 'spray_swift'] + (ucx_dep.found() ? ['ucx', 'ucx_own_tcp'] : []),
  depends: plugins,
  timeout: 600,
)

test('idle', executable('test_idle', 'test_idle.c', kwargs: fake_clock_program), timeout: 600)

mappings = executable('test_mappings', 'test_mappings.c', export_dynamic: true, kwargs: test_program)
test('mappings', mappings, depends: plugins, timeout: 600)

writeback = executable('test_writeback', 'test_writeback.c', export_dynamic: true, kwargs: test_program)
test('writeback', writeback, depends: plugins, timeout: 600)

if has_obj and etcd_module.length() > 0
  pipe_signal = executable('test_pipe_signal', 'test_pipe_signal.c', export_dynamic: true, kwargs: test_program)
  test('pipe_signal', pipe_signal, env: {'KVFERRY_PLUGIN_DIR': etcd_build_dir},
       depends: [plugins, etcd_module], timeout: 600)
endif

# `make test-rdma` runs these in its guest.
executable('test_spray_verbs', 'test_spray_verbs.c', kwargs: test_program)
executable('test_rdma', 'test_rdma.c', kwargs: test_program)

races = executable('test_races', 'test_races.c', kwargs: test_program, build_by_default: false)
if 'thread' in get_option('b_sanitize')
  routes = ['self', 'shared_memory', 'tcp', 'tcp_no_threads', 'spray', 'posix', 'posix_sync']
  foreach route : routes + (ucx_dep.found() ? ['ucx'] : [])
    test('races_' + route, races, args: route, suite: 'races', depends: plugins, timeout: 600)
  endforeach
  if has_obj
    test('races_obj', find_program('python3'), args: [seaweed_script, races, 'obj'],
         suite: 'races', depends: plugins, timeout: 600)
  endif
  foreach setup : ['tcp6', 'shared_memory_no_threads']
    test('callers_' + setup, conformance, args: [setup, 'threads_share_an_agent'], suite: 'races',
         depends: plugins, timeout: 600)
  endforeach
  test('many_clients', test_listener, args: 'serves_many_at_once', suite: 'races', timeout: 600)
endif

if has_libfabric
  subdir('efa')
endif
