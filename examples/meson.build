test(
  'example_transfer',
  executable('transfer', 'transfer.c', dependencies: kvferry_dep),
  env: {'UCX_NET_DEVICES': 'lo', 'KVFERRY_TCP_INTERFACES': 'lo'},
  suite: 'examples',
  timeout: 120,
)

# Built here for the compiler's and the linter's sake. tests/python/test_manual.py runs it.
shared_module('kvferry_plugin_unix', 'backend/unix.c', dependencies: kvferry_dep)
