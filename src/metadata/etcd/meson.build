# A module of its own, so that the library needs neither libcurl nor jansson.
etcd_deps = [
  dependency('libcurl', version: '>=7.62', required: false),
  dependency('jansson', required: false),
]
etcd_module = []
if etcd_deps[0].found() and etcd_deps[1].found()
  etcd_module += shared_module(
    'kvferry_etcd', 'etcd.c', 'gateway.c', '../../base/codec.c', '../../base/text.c',
    '../../sys/crypto.c',
    include_directories: internal_includes,
    dependencies: [kvferry_dep, system_deps, etcd_deps],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
    install_rpath: '$ORIGIN',
  )
endif
etcd_build_dir = meson.current_build_dir()
