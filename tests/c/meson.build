test_deps = [kvferry_dep, dependency('cmocka'), dependency('dl')]
test_includes = [internal_includes, include_directories('.', '../standin')]
support = static_library(
  'support',
  'support/testing.c',
  'support/pool.c',
  'support/setup.c',
  'support/stored.c',
  'support/target.c',
  'support/pair.c',
  'support/neighbours.c',
  include_directories: test_includes,
  dependencies: [test_deps, application_dep],
)
test_program = {'include_directories': test_includes, 'dependencies': test_deps, 'link_with': support}

conformance = executable(
  'test_conformance',
  'conformance/main.c',
  'conformance/transfers.c',
  'conformance/registration.c',
  'conformance/notifications.c',
  'conformance/faults.c',
  'conformance/gpu.c',
  'conformance/storage.c',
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

# Each line has a setup, and the local and remote memory. Those above cover dram-dram.
foreach line : import('fs').read('conformance/gpu-runs.txt').strip().split('\n')
  run = line.split()
  if run[0] in setups or run[0] in ['cuda_ipc_no_threads', 'gds', 'gds_mt'] or ucx_dep.found()
    test(
      '_'.join(run), conformance,
      args: [run[0], '--memory', run[1]],
      suite: 'gpu_conformance',
      env: {'LD_LIBRARY_PATH': standin_dir},
      depends: [plugins, standin, standin_cufile],
      timeout: 600,
    )
  endif
endforeach

if has_obj
  foreach memory : ['dram-object', 'vram-object']
    test(
      'obj_' + memory, find_program('python3'),
      args: [files('../storage/seaweed.py'), conformance, 'obj', '--memory', memory],
      suite: 'conformance',
      env: {'LD_LIBRARY_PATH': standin_dir},
      depends: [plugins, standin],
      timeout: 600,
    )
  endforeach
endif

# Each with the library's own sources that it needs, since the library hides them.
programs = {
  'bad_input': [],
  'copy': ['memory/copy.c'],
  'cpus': ['sys/cpus.c', 'base/text.c'],
  'inbox': ['relay/inbox.c', 'sys/poller.c', 'sys/thread.c', 'sys/cpus.c', 'base/text.c', 'base/error.c'],
  'metadata': ['base/codec.c'],
  'placement': ['core/placement.c'],
  'prepared': [],
  'region_map': ['memory/region.c'],
  'ring': ['backends/same_host/ring.c'],
  'tcp': [],
  'tcp_lending': [],
}
foreach name, internals : programs
  sources = ['test_@0@.c'.format(name)]
  foreach source : internals
    sources += meson.project_source_root() / 'src' / source
  endforeach
  test(name, executable('test_' + name, sources, kwargs: test_program), depends: plugins, timeout: 600)
endforeach

test(
  'fork', executable('test_fork', 'test_fork.c', kwargs: test_program),
  args: ['shared_memory_no_threads', 'tcp4', 'spray_swift'] + (ucx_dep.found() ? ['ucx', 'ucx_own_tcp'] : []),
  depends: plugins,
  timeout: 600,
)

test(
  'spread', executable('test_spread', 'test_spread.c', kwargs: test_program),
  suite: 'races',
  timeout: 600,
)

test(
  'allocation',
  executable('test_allocation', 'test_allocation.c', export_dynamic: true, kwargs: test_program),
  args: ['shared_memory_no_threads', 'tcp4'] + (ucx_dep.found() ? ['shared_memory', 'ucx'] : []),
  depends: plugins,
  timeout: 600,
)

mappings = executable('test_mappings', 'test_mappings.c', export_dynamic: true, kwargs: test_program)
test('mappings', mappings, depends: plugins, timeout: 600)

writeback = executable('test_writeback', 'test_writeback.c', export_dynamic: true, kwargs: test_program)
test('writeback', writeback, depends: plugins, timeout: 600)

if has_obj and etcd_module.length() > 0
  pipe_signal = executable('test_pipe_signal', 'test_pipe_signal.c', export_dynamic: true, kwargs: test_program)
  test('pipe_signal', pipe_signal, env: {'KVFERRY_PLUGIN_DIR': etcd_build_dir},
       depends: [plugins, etcd_module], timeout: 600)
endif

scripted_plugin = shared_module(
  'scripted_plugin', 'scripted/plugin.c',
  include_directories: test_includes,
  dependencies: kvferry_dep,
)
scripted = executable(
  'test_scripted',
  'scripted/main.c',
  'scripted/carrier.c',
  'scripted/stage.c',
  'scripted/loading.c',
  'scripted/ordering.c',
  'scripted/damage.c',
  'scripted/greeting.c',
  'scripted/resuming.c',
  'scripted/hardware.c',
  'scripted/fencing.c',
  'scripted/liveness.c',
  export_dynamic: true,
  kwargs: test_program,
)
test('scripted', scripted, args: scripted_plugin, timeout: 600)

if ucx_dep.found()
  ucx_options = executable(
    'test_ucx_options', 'test_ucx_options.c',
    c_args: '-DKVFERRY_ENABLE_RCACHE=@0@'.format(get_option('enable_rcache').to_int()),
    kwargs: test_program,
  )
  test('ucx_options', ucx_options, suite: 'ucx_options', depends: plugins, timeout: 600)
endif

# `make test-rdma` runs this one in its guest.
executable('test_rdma', 'test_rdma.c', kwargs: test_program)
