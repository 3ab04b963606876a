spray_sources = files(
  'backend.c',
  'channel.c',
  'control.c',
  'draining.c',
  'handshake.c',
  'liveness.c',
  'port.c',
  'send.c',
  'settings.c',
  'validation.c',
  'wire/table.c',
  'wire/udp.c',
  'wire/udp_io.c',
  'wire/udp_sockets.c',
  'wire/verbs/affinity.c',
  'wire/verbs/devices.c',
  'wire/verbs/library.c',
  'wire/verbs/memory.c',
  'wire/verbs/nics.c',
  'wire/verbs/qp.c',
  'wire/verbs/qp_recovery.c',
  'wire/verbs/queues.c',
  'wire/verbs/rma.c',
  'wire/verbs/send.c',
  'wire/verbs/verbs.c',
)

# Headers alone: xxHash is inlined, and the other libraries are loaded on demand.
spray_headers = []
has_xdp = cc.has_header_symbol('linux/bpf.h', 'BPF_F_XDP_HAS_FRAGS')
foreach name, version : {'libxdp': '>=1.2', 'libbpf': '>=0.8'}
  headers = dependency(name, version: version, required: false)
  has_xdp = has_xdp and headers.found()
  spray_headers += headers.partial_dependency(compile_args: true, includes: true)
endforeach
if has_xdp
  spray_sources += files(
    'wire/xdp/attach.c',
    'wire/xdp/library.c',
    'wire/xdp/next_hop.c',
    'wire/xdp/program.c',
    'wire/xdp/queue.c',
    'wire/xdp/receive.c',
    'wire/xdp/send.c',
    'wire/xdp/xdp.c',
  )
else
  spray_sources += files('wire/xdp/absent.c')
endif

if has_libfabric
  spray_sources += libfabric_loader + files(
    'wire/libfabric/dgram.c',
    'wire/libfabric/endpoints.c',
    'wire/libfabric/io.c',
    'wire/libfabric/nics.c',
    'wire/libfabric/peers.c',
  )
else
  spray_sources += files('wire/libfabric/absent.c')
endif

has_spray = true
foreach name : ['libxxhash', 'libibverbs']
  headers = dependency(name, required: get_option('tests'))
  if headers.found()
    spray_headers += headers.partial_dependency(compile_args: true, includes: true)
  else
    spray_sources = files('absent.c')
    has_spray = false
  endif
endforeach
