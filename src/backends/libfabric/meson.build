libfabric_sources = libfabric_loader + files(
  'buffer.c', 'channel.c', 'endpoint.c', 'frames.c', 'lease.c', 'memory.c', 'nics.c', 'path.c',
  'plugin.c', 'port.c', 'presence.c', 'rail.c', 'rma.c', 'state.c', '../../base/codec.c',
  '../../base/text.c', '../../sys/address.c', '../../sys/identity.c', '../../sys/interfaces.c',
  '../../sys/pci.c', '../../sys/poller.c',
)
