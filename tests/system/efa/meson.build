foreach run : [['libfabric_efa', 'dram-dram'], ['libfabric_efa_gpudirect', 'vram-vram']]
  arguments = [run[0], '--memory', run[1]]
  test(run[0], on_p5, args: [conformance, arguments], kwargs: on_fake_efa)
  test('chaos_' + run[0], on_p5, args: [chaos, arguments], kwargs: on_fake_efa)
endforeach
test('fleet_libfabric_efa', on_p5, args: [fleet, 'libfabric_efa', 'a_revoked*'], kwargs: on_fake_efa)

test_efa = executable(
  'test_efa', 'main.c', 'fixture.c', 'routes.c', 'failures.c', 'bad_input.c', '../gpu/buffer.c',
  '../gpu/process.c', '../../../src/base/codec.c', efa_host_source,
  kwargs: gpu_rma_program,
)
test('efa', on_p5, args: test_efa, kwargs: on_fake_efa)
