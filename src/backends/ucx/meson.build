ucx_feature = get_option('ucx')
ucx_prefix = get_option('ucx_path')
ucx_library_dir = ''
ucx_rpath = ''
ucx_is_temporary = false

# The wheel runs with the libucx package that pip installs beside it.
if ucx_prefix == '' and get_option('python') and ucx_feature.allowed()
  packaged = run_command(py, '-c', 'import libucx; print(libucx.__path__[0])', check: false)
  if packaged.returncode() == 0
    ucx_prefix = packaged.stdout().strip()
    ucx_rpath = '$ORIGIN/../libucx/lib'
    temporary = run_command(py, '-c', 'import tempfile; print(tempfile.gettempdir())', check: true)
    ucx_is_temporary = ucx_prefix.startswith(temporary.stdout().strip() + '/')
  endif
endif

if ucx_prefix == '' or ucx_feature.disabled()
  ucx_dep = dependency('ucx', version: '>=1.19', required: ucx_feature)
elif ucx_prefix == 'system'
  ucx_dep = dependency('ucx', version: '>=1.19')
elif ucx_is_temporary
  # Given the libraries' paths, Meson would leave pip's build environment in the rpath, and anyone
  # could later put a library there.
  ucx_library_dir = ucx_prefix / 'lib'
  ucx_dep = declare_dependency(
    compile_args: ['-isystem', ucx_prefix / 'include'],
    link_args: ['-L' + ucx_library_dir, '-lucp', '-luct', '-lucs'],
  )
else
  if not fs.is_absolute(ucx_prefix) or not fs.is_file(ucx_prefix / 'include/ucp/api/ucp.h')
    error('ucx_path must be "system", or an absolute path with include/ucp/api/ucp.h under it:',
          ucx_prefix)
  endif
  ucx_library_dir = ucx_prefix / (fs.exists(ucx_prefix / 'lib64/libucp.so') ? 'lib64' : 'lib')
  ucx_libraries = []
  foreach name : ['ucp', 'uct', 'ucs']
    ucx_libraries += cc.find_library(name, dirs: ucx_library_dir, static: false)
  endforeach
  ucx_dep = declare_dependency(
    compile_args: ['-isystem', ucx_prefix / 'include'],
    dependencies: ucx_libraries,
  )
  if ucx_rpath == ''
    ucx_rpath = ucx_library_dir
  endif
endif

# Or the installed backend would run with another UCX than pkg-config found, or with none.
if ucx_dep.found() and ucx_dep.type_name() == 'pkgconfig'
  ucx_library_dir = ucx_dep.get_variable('libdir', default_value: '')
  ucx_rpath = ucx_library_dir
endif

if ucx_dep.found()
  ucx_sources = files('address.c', 'buffer.c', 'channel.c', 'config.c', 'devices.c', 'endpoint.c',
                      'failure.c', 'memory.c', 'networks.c', 'nvidia.c', 'overrides.c', 'plugin.c',
                      'port.c', 'probe.c', 'reach.c', 'rma.c', '../../sys/address.c',
                      '../../sys/interfaces.c')
endif
