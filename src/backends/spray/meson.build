spray_sources = files(
  'backend.c',
  'channel.c',
  'handshake.c',
  'ids.c',
  'liveness.c',
  'port.c',
  'settings.c',
  'udp.c',
  'udp_sockets.c',
  'verbs/cards.c',
  'verbs/library.c',
  'verbs/memory.c',
  'verbs/pairs.c',
  'verbs/queues.c',
  'verbs/renewal.c',
  'verbs/sending.c',
  'verbs/transfers.c',
)

# Headers alone: xxHash is inlined, and libibverbs is loaded where there is a card.
spray_headers = []
foreach name : ['libxxhash', 'libibverbs']
  spray_headers += dependency(name).partial_dependency(compile_args: true, includes: true)
endforeach
