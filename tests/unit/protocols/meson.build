# Linked from an archive, the library's own tables yield to the ones here.
test(
  'protocols',
  executable(
    'test_protocols', 'test_protocols.c', 'toy_protocol.c', 'toy_filters.c', 'protocols.c',
    '../scripted/transport.c', '../scripted/stage.c', '../../support/testing.c',
    '../../support/neighbours.c',
    include_directories: test_includes,
    dependencies: [dependency('cmocka'), system_deps],
    link_with: library_archive,
    export_dynamic: true,  # so that the plugin finds its backend here
  ),
  args: scripted_plugin,
  timeout: 300,
)
