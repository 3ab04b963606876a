races = executable('test_races', 'test_races.c', kwargs: test_program, build_by_default: false)
if 'thread' in get_option('b_sanitize')
  routes = ['self', 'shared_memory', 'tcp', 'tcp_no_threads', 'spray', 'posix', 'posix_sync']
  foreach route : routes + (ucx_dep.found() ? ['ucx'] : [])
    test('races_' + route, races, args: route, suite: 'races', depends: plugins, timeout: 600)
  endforeach
  if has_obj
    test('races_obj', find_program('python3'), args: [files('../storage/seaweed.py'), races, 'obj'],
         suite: 'races', depends: plugins, timeout: 600)
  endif
  foreach setup : ['tcp6', 'shared_memory_no_threads']
    test('callers_' + setup, conformance, args: [setup, 'threads_share_an_agent'], suite: 'races',
         depends: plugins, timeout: 600)
  endforeach
  test('many_clients', test_listener, args: 'serves_many_at_once', suite: 'races', timeout: 600)
endif
