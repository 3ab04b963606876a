ucx_feature = get_option('ucx')
ucx_prefix = get_option('ucx_path')
ucx_rpath = ucx_prefix == '' ? '' : ucx_prefix / 'lib'

# The wheel runs with the libucx package that pip installs beside it.
if ucx_prefix == '' and get_option('python') and ucx_feature.allowed()
  packaged = run_command(py, '-c', 'import libucx; print(libucx.__path__[0])', check: false)
  if packaged.returncode() == 0
    ucx_prefix = packaged.stdout().strip()
    ucx_rpath = '$ORIGIN/../libucx/lib'
  endif
endif

if ucx_prefix == '' or ucx_feature.disabled()
  ucx_dep = dependency('ucx', version: '>=1.19', required: ucx_feature)
else
  ucx_libraries = []
  foreach name : ['ucp', 'uct', 'ucs']
    ucx_libraries += cc.find_library(name, dirs: ucx_prefix / 'lib', static: false)
  endforeach
  ucx_dep = declare_dependency(
    compile_args: ['-isystem', ucx_prefix / 'include'],
    dependencies: ucx_libraries,
  )
endif

if ucx_dep.found()
  ucx_sources = files('buffer.c', 'channel.c', 'config.c', 'devices.c', 'endpoint.c', 'plugin.c',
                      'port.c', 'rma.c')
endif
