py.extension_module(
  '_core',
  files(
    'extension/agent.c',
    'extension/allocation.c',
    'extension/arguments.c',
    'extension/backends.c',
    'extension/deadline.c',
    'extension/exchange.c',
    'extension/guard.c',
    'extension/indices.c',
    'extension/list.c',
    'extension/module.c',
    'extension/nixl_handle.c',
    'extension/nixl_table.c',
    'extension/notifications.c',
    'extension/peers.c',
    'extension/pins.c',
    'extension/regions.c',
    'extension/rows.c',
    'extension/storage.c',
    'extension/xfer.c',
    'extension/xfer_make.c',
  ),
  dependencies: [kvferry_dep, dependency('threads'), py.dependency().as_system()],
  limited_api: '3.11',
  install: true,
  install_rpath: '$ORIGIN',
  subdir: 'kvferry',
)

py.install_sources('_kvferry_replace_nixl.py', 'kvferry_replace_nixl.pth')

# For kvferry.get_include().
install_subdir('../include/kvferry', install_dir: package_dir / 'include', install_tag: 'python-runtime')

install_subdir(
  'kvferry',
  install_dir: package_dir,
  install_tag: 'python-runtime',
  strip_directory: true,
  exclude_directories: ['__pycache__', 'nixl/__pycache__'],
)
