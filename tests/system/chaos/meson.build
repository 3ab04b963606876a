chaos_sources = files(
  'board.c',
  'contents.c',
  'director.c',
  'initiator.c',
  'main.c',
  'member.c',
  'messages.c',
  'resources.c',
  'sockets.c',
  'target.c',
  'transient.c',
)
chaos_parts = static_library('chaos', chaos_sources, include_directories: test_includes,
                             dependencies: test_deps)
chaos = executable('test_chaos', link_whole: chaos_parts, kwargs: test_program)

# Each line has a setup of tests/support/setup.c, and its memory. `make soak` reads them too.
foreach line : fs.read('routes.txt').strip().split('\n')
  run = line.split()
  if ucx_dep.found() or run[0] not in ['shared_memory', 'cuda_ipc', 'ucx']
    test(
      'chaos_' + '_'.join(run), chaos,
      args: [run[0], '--memory', run[1]],
      suite: 'chaos',
      env: {'LD_LIBRARY_PATH': fake_cuda_dir} + (run[0] == 'libfabric_tcp' ? libfabric_leaks : {}),
      depends: [plugins, fake_cuda],
      timeout: 600,
    )
  endif
endforeach

# Before version 2.5, shm holds its peer's lock for so long that a frozen peer hangs it.
# rxd overruns its sockets, and waits up to 4 s between retransmissions.
foreach setup, options : {'libfabric_tcp': [], 'libfabric_shm': [], 'libfabric_rxd': ['--stall-ms', '5000']}
  test('chaos_2_' + setup, chaos, args: [setup, options], suite: ['chaos', 'libfabric'],
       env: libfabric_leaks + {'LD_LIBRARY_PATH': new_libfabric}, depends: plugins, timeout: 600)
endforeach

# The same test over a library that breaks a promise on purpose, which it must notice.
wrapped = []
foreach name : ['notification_send', 'peer_revoke', 'xfer_create', 'xfer_set_notification', 'xfer_test']
  wrapped += '-Wl,--wrap=kvf_' + name
endforeach
faulty_chaos = executable('chaos_with_faults', 'faults.c', link_whole: chaos_parts, link_args: wrapped,
                      kwargs: test_program)
test('chaos_notices_faults', find_program('notices-faults.sh'), args: faulty_chaos, suite: 'chaos',
     timeout: 600)
