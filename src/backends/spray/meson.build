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

# Headers alone: xxHash is inlined, and libibverbs is loaded where there is an RDMA NIC.
spray_headers = []
foreach name : ['libxxhash', 'libibverbs']
  headers = dependency(name, required: get_option('tests'))
  if headers.found()
    spray_headers += headers.partial_dependency(compile_args: true, includes: true)
  else
    spray_sources = files('absent.c')
  endif
endforeach
