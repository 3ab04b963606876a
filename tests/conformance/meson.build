conformance = executable(
  'test_conformance',
  'main.c',
  'transfers.c',
  'registration.c',
  'notifications.c',
  'faults.c',
  'allocated.c',
  'gpu.c',
  'storage.c',
  kwargs: test_program,
)
setups = ['self', 'shared_memory_no_threads', 'tcp4', 'tcp6', 'tcp_no_threads']
setups += ['shared_memory_many_cpus', 'tcp_many_cpus']
setups += ['posix', 'posix_uring', 'posix_no_threads', 'gds_staged']
if ucx_dep.found()
  setups += ['shared_memory', 'ucx', 'ucx_workers', 'ucx_no_threads', 'ucx_own_tcp']
endif
foreach setup : setups
  test(setup, conformance, args: setup, suite: 'conformance', depends: plugins, timeout: 600)
endforeach

foreach run : [
  ['shared_memory_many_cpus', 'allocated-allocated'],
  ['shared_memory_many_cpus', 'allocated-dram'],
  ['shared_memory_no_threads', 'allocated-allocated'],
  ['shared_memory_no_threads', 'dram-allocated'],
]
  test('_'.join(run), conformance, args: [run[0], '--memory', run[1]], suite: 'conformance', timeout: 600)
endforeach

# Each line has a setup, and the local and remote memory. The runs above cover dram-dram.
foreach line : import('fs').read('gpu-runs.txt').strip().split('\n')
  run = line.split()
  if run[0] in setups or run[0] in ['cuda_ipc_no_threads', 'cuda_ipc_tcp', 'gds', 'gds_mt'] or ucx_dep.found()
    test(
      '_'.join(run), conformance,
      args: [run[0], '--memory', run[1]],
      suite: 'gpu_conformance',
      env: {'LD_LIBRARY_PATH': fake_cuda_dir},
      depends: [plugins, fake_cuda, fake_cufile],
      timeout: 600,
    )
  endif
endforeach

# The rows above cover what is the same for every kind of device. The last two here are staged.
hip_runs = [
  ['self', 'hip_vram-hip_chunks'],
  ['cuda_ipc_no_threads', 'hip_vram-hip_vram'],
  ['cuda_ipc_no_threads', 'hip_pinned-hip_chunks'],
  ['cuda_ipc_no_threads', 'hip_vram-vram'],
  ['tcp4', 'vram-hip_vram'],
]
foreach run : hip_runs
  has_cuda = 'vram' in run[1].split('-')
  test(
    '_'.join(run), conformance,
    args: [run[0], '--memory', run[1]],
    suite: ['gpu_conformance', 'hip'],
    env: {'LD_LIBRARY_PATH': [fake_hip_dir] + (has_cuda ? [fake_cuda_dir] : [])},
    depends: [plugins, fake_hip, has_cuda ? fake_cuda : []],
    timeout: 600,
  )
endforeach

if has_obj
  foreach memory : ['dram-object', 'vram-object']
    test(
      'obj_' + memory, find_program('python3'),
      args: [seaweed_script, conformance, 'obj', '--memory', memory],
      suite: 'conformance',
      env: {'LD_LIBRARY_PATH': fake_cuda_dir},
      depends: [plugins, fake_cuda],
      timeout: 600,
    )
  endforeach
endif

test(
  'example_backend', conformance,
  args: ['--backend', 'unix'],
  suite: 'conformance',
  env: {'KVFERRY_PLUGIN_DIR': fs.parent(example_backend.full_path())},
  depends: example_backend,
  timeout: 600,
)
test('storage_backend_by_name', conformance, args: ['--backend', 'POSIX'], suite: 'conformance',
     depends: plugins, timeout: 600)

# LIBFABRIC on the system's libfabric, and on conda-forge's, which `make` installs.
new_libfabric = meson.project_source_root() / 'build/libfabric/lib'
libfabric_leaks = {'LSAN_OPTIONS': 'suppressions=' + (meson.project_source_root() / 'tests/support/libfabric-leaks.txt')}
foreach setup : ['libfabric_tcp', 'libfabric_shm', 'libfabric_rxd']
  test(setup, conformance, args: setup, suite: ['conformance', 'libfabric'], env: libfabric_leaks,
       depends: plugins, timeout: 600)
endforeach
foreach name, arguments : {
  'libfabric_2_tcp': ['libfabric_tcp'],
  'libfabric_2_no_threads': ['libfabric_no_threads'],
  'libfabric_2_vram': ['libfabric_tcp', '--memory', 'vram-vram'],
}
  test(name, conformance, args: arguments, suite: ['conformance', 'libfabric'],
       env: libfabric_leaks + {'LD_LIBRARY_PATH': [new_libfabric, fake_cuda_dir]},
       depends: [plugins, fake_cuda], timeout: 600)
endforeach

# SPRAY with loss, and each on a loopback of another MTU.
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
foreach name, mtu : has_xdp ? {'spray_xdp': '9000', 'spray_xdp_no_threads': '1500'} : {}
  test(name, find_program('routed.sh'), args: [mtu, conformance, name], suite: ['conformance', 'spray'],
       timeout: 600)
endforeach
test('spray_libfabric', conformance, args: 'spray_libfabric', suite: ['conformance', 'spray'], timeout: 600)
test('spray_same_host', conformance, args: 'spray_same_host', suite: ['conformance', 'spray'], timeout: 600)
test(
  'spray_vram', conformance,
  args: ['spray_swift', '--memory', 'vram-vram'],
  suite: ['gpu_conformance', 'spray'],
  env: {'LD_LIBRARY_PATH': fake_cuda_dir},
  depends: fake_cuda,
  timeout: 600,
)
