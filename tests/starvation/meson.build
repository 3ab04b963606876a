starvation = executable('test_starvation', 'test_starvation.c', 'saboteur.c', 'steps.c',
                        kwargs: test_program)
plans = ['shared_memory', 'tcp', 'spray', 'listener', 'posix', 'posix_no_threads']
foreach plan : plans + (ucx_dep.found() ? ['ucx'] : [])
  test('starved_' + plan, starvation, args: plan, suite: 'starvation', depends: plugins, timeout: 600)
endforeach
