test_capi = executable(
  'test_capi',
  'main.c',
  'library.c',
  'side.c',
  'containers.c',
  'backends.c',
  'metadata.c',
  'transfers.c',
  'notifications.c',
  include_directories: [test_includes, include_directories('../../../compat/capi')],
  dependencies: test_deps,
  link_with: support,
)

# The program loads the library by its bare name, as the Rust crate does.
foreach backend : ucx_dep.found() ? ['TCP', 'UCX'] : ['TCP']
  foreach route, same_host : {'same_host': '1', 'network': '0'}
    capi_env = environment({'KVFERRY_SAME_HOST': same_host})
    capi_env.prepend('LD_LIBRARY_PATH', fs.parent(nixl_capi.full_path()))
    test('capi_@0@_@1@'.format(backend.to_lower(), route), test_capi, args: backend, env: capi_env,
         suite: 'capi', depends: [nixl_capi, plugins], timeout: 600)
  endforeach
endforeach
