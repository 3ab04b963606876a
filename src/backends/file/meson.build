uring_dep = dependency('liburing', version: '>=2.0', required: false)

# With some of the library's own sources, since it hides them.
file_sources = files('bounce.c', 'nowait.c', 'open.c', 'sync.c', 'transfer.c',
                     uring_dep.found() ? 'ring.c' : 'no_ring.c',
                     '../../sys/thread.c', '../../sys/cpus.c', '../../base/text.c')
gds_sources = files('cufile.c', 'gds.c', 'gds_transfer.c')
