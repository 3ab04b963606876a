# The headers alone: the library is loaded on demand.
libfabric_headers = dependency('libfabric', version: '>=1.17', required: get_option('tests'))
has_libfabric = libfabric_headers.found()
libfabric_headers = libfabric_headers.partial_dependency(compile_args: true, includes: true)
libfabric_loader = files('libfabric.c', '../../sys/imports.c')
