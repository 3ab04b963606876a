gpu_lane_program = test_program + {'dependencies': test_deps + [application_dep]}
on_standin = {
  'suite': 'gpu_ucx',
  'env': {'LD_LIBRARY_PATH': standin_with_nvml_dirs},
  'timeout': 600,
}

test(
  'direct_lane',
  executable(
    'test_direct_lane', 'test_direct_lane.c', '../c/scripted/carrier.c', '../c/scripted/stage.c',
    export_dynamic: true,
    kwargs: gpu_lane_program,
  ),
  args: scripted_plugin,
  depends: standin,
  kwargs: on_standin,
)

if ucx_dep.found()
  backend_dir = meson.project_source_root() / 'src/backends/ucx'
  test(
    'reach',
    executable(
      'test_reach', 'test_reach.c', backend_dir / 'reach.c', backend_dir / 'memory.c',
      backend_dir / 'nvidia.c', backend_dir / 'devices.c', backend_dir / 'failure.c',
      backend_dir / '../../base/codec.c',
      c_args: '-Dasm=__asm__',
      kwargs: test_program + {'dependencies': test_deps + [ucx_dep]},
      build_rpath: ucx_rpath,
    ),
    kwargs: on_standin,
  )
  test(
    'ucx_vram',
    executable(
      'test_ucx_vram', 'test_ucx_vram.c', backend_dir / 'nvidia.c',
      kwargs: test_program + {
        'dependencies': test_deps + [application_dep, ucx_dep.partial_dependency(compile_args: true)],
      },
    ),
    depends: [plugins, standin, standin_nvml],
    kwargs: on_standin,
  )
endif
