# The driver sees the public headers alone, as anybody's plugin does.
ramdisk = shared_module('ramdisk', 'ramdisk.c', dependencies: kvferry_dep)
test(
  'storage_driver',
  executable('test_storage_driver', 'test_storage_driver.c', export_dynamic: true, kwargs: test_program),
  args: ramdisk,
  timeout: 300,
)
