# The optional parts: whether each is built, and the Debian packages that it needs.
parts = {
  'The UCX backend': [ucx_dep.found(), 'UCX 1.19 or newer, or -Ducx_path'],
  'The SPRAY backend': [has_spray, 'libxxhash-dev and libibverbs-dev'],
  'AF_XDP for SPRAY': [has_xdp, 'libxdp-dev and libbpf-dev'],
  'EFA, through libfabric': [has_libfabric, 'libfabric-dev'],
  'The OBJ backend, for S3': [has_obj, 'libcurl4-openssl-dev'],
  'AWS credentials other than plain keys': [aws_auth.found(), 'aws-c-auth, under -Daws_path'],
  'etcd': [etcd_module.length() > 0, 'libcurl4-openssl-dev and libjansson-dev'],
  'io_uring': [uring_dep.found(), 'liburing-dev'],
  'JSON in kvferry bench': [bench_json_dep.found(), 'libjansson-dev'],
}

# pip shows the warnings only with -v, so the command keeps the list too.
unbuilt_parts = ''
foreach name, part : parts
  summary(name, part[0], bool_yn: true, section: 'Parts')
  if not part[0]
    unbuilt_parts += '{"@0@", "@1@"},'.format(name, part[1])
    warning('@0@ is left out. It needs @1@.'.format(name, part[1]))
  endif
endforeach
if unbuilt_parts != '' and get_option('all_parts')
  error('all_parts is set, but the parts that are named above are left out')
endif

if ucx_dep.found() and not fs.exists(ucx_library_dir / 'ucx/libuct_ib.so.0')
  warning('This UCX has no RDMA. For that, install the wheel of `make wheel`, or set KVFERRY_UCX.')
endif
