# Linked from an archive, the library's own table of devices yields to the one here.
library_archive = static_library('library', objects: kvferry.extract_all_objects(recursive: true))
test(
  'device',
  executable(
    'test_device', 'test_device.c', 'toy.c', 'devices.c', '../../support/testing.c',
    include_directories: test_includes,
    dependencies: [dependency('cmocka'), system_deps, application_dep],
    link_with: library_archive,
    export_dynamic: true,  # so that plugins call this copy of the library
  ),
  env: {
    'LD_LIBRARY_PATH': fake_cuda_with_nvml_dirs,
    'KVFERRY_PLUGIN_DIR': meson.project_build_root() / 'src',
  },
  depends: [fake_cuda, plugins],
  timeout: 300,
)
