test(
  'example_transfer',
  executable('transfer', 'transfer.c', dependencies: kvferry_dep),
  env: {'UCX_NET_DEVICES': 'lo', 'KVFERRY_TCP_INTERFACES': 'lo'},
  suite: 'examples',
  timeout: 120,
)

example_backend = shared_module('kvferry_plugin_unix', 'backend/unix.c', dependencies: kvferry_dep)
