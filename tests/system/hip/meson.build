test(
  'hip',
  executable(
    'test_hip', 'test_hip.c',
    # For the tests that call the table themselves.
    objects: kvferry.extract_objects(hip_sources, 'device/device.c', 'device/dependency.c', 'device/ipc.c'),
    link_depends: fake_cuda,
    kwargs: test_program + {'dependencies': test_deps + [application_dep]},
  ),
  # By its path, or Meson would put the CUDA driver where the library finds it.
  args: [fake_cuda.full_path(), fake_hip],
  suite: 'hip',
  env: {'LD_LIBRARY_PATH': fake_hip_dir},
  timeout: 600,
)
