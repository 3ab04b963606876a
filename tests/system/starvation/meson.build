starvation = executable('test_starvation', 'test_starvation.c', 'fault_injector.c', 'steps.c',
                        kwargs: test_program)
plans = ['shared_memory', 'tcp', 'spray', 'listener', 'posix', 'posix_no_threads']
foreach plan : plans + (ucx_dep.found() ? ['ucx'] : [])
  test('starved_' + plan, starvation, args: plan, suite: 'starvation', depends: plugins, timeout: 600)
endforeach
test('starved_gds', starvation, args: 'gds', env: {'LD_LIBRARY_PATH': fake_cuda_dir},
     suite: 'starvation', depends: [plugins, fake_cuda, fake_cufile], timeout: 600)
if has_obj
  test('starved_obj', find_program('python3'), args: [seaweed_script, starvation, 'obj'],
       suite: 'starvation', depends: plugins, timeout: 600)
endif
if etcd_module.length() > 0
  test('starved_etcd', find_program('python3'),
       args: [store_servers_script, 'etcd', starvation, 'etcd'],
       env: {'KVFERRY_PLUGIN_DIR': etcd_build_dir, 'ETCD_UNSAFE_NO_FSYNC': 'true'},
       suite: 'starvation', depends: etcd_module, timeout: 600)
endif
