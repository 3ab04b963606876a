spray_sources = files(
  'backend.c',
  'channel.c',
  'handshake.c',
  'ids.c',
  'liveness.c',
  'port.c',
  'remnant.c',
  'settings.c',
  'trial.c',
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
  headers = dependency(name, required: get_option('tests'))
  if headers.found()
    spray_headers += headers.partial_dependency(compile_args: true, includes: true)
  else
    spray_sources = files('absent.c')
  endif
endforeach
summary('SPRAY backend', spray_headers.length() == 2, bool_yn: true)
