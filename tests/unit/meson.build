# Each with the library's own sources that it needs, since the library hides them.
programs = {
  'accept_loop': ['sys/listener.c', 'sys/poller.c', 'sys/spare_fds.c', 'base/error.c'],
  'bad_input': [],
  'bottleneck': ['telemetry/report.c'],
  'copy': ['device/host/copy.c', 'sys/rseq.c'],
  'cpus': ['sys/cpus.c', 'base/text.c'],
  'inbox': ['conn/inbox.c', 'sys/poller.c', 'sys/thread.c', 'sys/cpus.c', 'base/text.c', 'base/error.c'],
  'metadata': ['base/codec.c'],
  'pci': ['sys/pci.c'],
  'placement': ['worker/placement.c'],
  'pool': ['memory/pool.c'],
  'prepared': [],
  'region_map': ['memory/region.c'],
  'sched': ['worker/sched.c', 'worker/timer.c'],
  'ring': ['backends/same_host/ring.c'],
}
foreach name, internals : programs
  sources = ['test_@0@.c'.format(name)]
  foreach source : internals
    sources += meson.project_source_root() / 'src' / source
  endforeach
  test(name, executable('test_' + name, sources, kwargs: fake_clock_program), depends: plugins,
       timeout: 600)
endforeach

test(
  'stripes', executable('test_stripes', 'test_stripes.c', kwargs: test_program),
  suite: 'races',
  timeout: 600,
)

test('watch', executable('test_watch', 'test_watch.c', kwargs: test_program), suite: 'races')

test(
  'allocation',
  executable('test_allocation', 'test_allocation.c', export_dynamic: true, kwargs: test_program),
  args: ['shared_memory_no_threads', 'tcp4'] + (ucx_dep.found() ? ['shared_memory', 'ucx'] : []),
  depends: plugins,
  timeout: 600,
)

scripted_plugin = shared_module(
  'scripted_plugin', 'scripted/plugin.c',
  include_directories: test_includes,
  dependencies: kvferry_dep,
)
scripted = executable(
  'test_scripted',
  'scripted/main.c',
  'scripted/transport.c',
  'scripted/stage.c',
  'scripted/loading.c',
  'scripted/ordering.c',
  'scripted/damage.c',
  'scripted/one_copy.c',
  'scripted/handshake.c',
  'scripted/resuming.c',
  'scripted/rma.c',
  'scripted/fencing.c',
  'scripted/liveness.c',
  'scripted/scheduling.c',
  'scripted/rerouting.c',
  'scripted/long_path.c',
  'scripted/totals.c',
  export_dynamic: true,
  kwargs: fake_clock_program,
)
test('scripted', scripted, args: scripted_plugin, timeout: 600)

if ucx_dep.found()
  ucx_options = executable(
    'test_ucx_options', 'test_ucx_options.c',
    c_args: '-DKVFERRY_ENABLE_RCACHE=@0@'.format(get_option('enable_rcache').to_int()),
    kwargs: test_program,
  )
  test('ucx_options', ucx_options, suite: 'ucx_options', depends: plugins, timeout: 600)
  test(
    'ucx_polling',
    executable('test_ucx_polling', 'test_ucx_polling.c', export_dynamic: true, kwargs: test_program),
    depends: plugins,
    timeout: 600,
  )
endif

test('fake_clock', executable('test_fake_clock', 'test_fake_clock.c', kwargs: fake_clock_program),
     timeout: 300)
test('settings', executable('test_settings', 'test_settings.c', kwargs: test_program))
test('telemetry', executable('test_telemetry', 'test_telemetry.c', kwargs: test_program),
     timeout: 300)

subdir('device')
subdir('protocols')
subdir('spray')
subdir('storage')
