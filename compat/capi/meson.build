# In a folder of its own, which no loader searches unasked, so that it never shadows a real NIXL.
capi_folder = get_option('python') ? 'capi' : 'kvferry' / 'capi'
nixl_capi = shared_library(
  'nixl_capi',
  'agent.c',
  'backends.c',
  'descriptors.c',
  'failure.c',
  'metadata.c',
  'notifications.c',
  'options.c',
  'params.c',
  'queries.c',
  'requests.c',
  'storage.c',
  'unsupported.c',
  dependencies: kvferry_dep,
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: library_dir / capi_folder,
  install_rpath: get_option('python') ? '$ORIGIN/..' : '$ORIGIN/../..',
)
