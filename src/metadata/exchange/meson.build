exchange_sources = files(
  'client.c',
  'exchange.c',
  'fetcher.c',
  'follower.c',
  'nvidia_peer.c',
  'publisher.c',
  'server.c',
  'session.c',
  'sockets.c',
  'store.c',
  'tcp_client.c',
  'tcpstore.c',
)
