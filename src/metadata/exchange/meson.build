exchange_sources = files(
  'client.c',
  'exchange.c',
  'fetcher.c',
  'follower.c',
  'identify.c',
  'publisher.c',
  'server.c',
  'session.c',
  'sockets.c',
  'store.c',
  'tcpstore.c',
  'wire.c',
)
