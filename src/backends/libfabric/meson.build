# The headers alone: the library is loaded on demand.
has_libfabric = cc.has_header('rdma/fi_ext.h', required: get_option('tests'))
libfabric_sources = files(
  'buffer.c', 'channel.c', 'endpoint.c', 'frames.c', 'lease.c', 'memory.c', 'nics.c', 'path.c',
  'plugin.c', 'port.c', 'rail.c', 'rma.c', '../common/libfabric.c', '../../base/codec.c',
  '../../base/text.c', '../../sys/address.c', '../../sys/identity.c', '../../sys/imports.c',
  '../../sys/interfaces.c', '../../sys/pci.c',
)
