internal_includes = [public_includes, include_directories('.')]
system_deps = [dependency('threads'), dependency('dl')]

library_sources = files(
  'base/codec.c',
  'base/error.c',
  'base/log.c',
  'base/options.c',
  'base/settings.c',
  'base/settings_table.c',
  'base/sized.c',
  'base/text.c',
  'base/toml.c',
  'sys/address.c',
  'sys/address_pairs.c',
  'sys/backing.c',
  'sys/cpus.c',
  'sys/crypto.c',
  'sys/fork.c',
  'sys/identity.c',
  'sys/interfaces.c',
  'sys/listener.c',
  'sys/mappings.c',
  'sys/memfd.c',
  'sys/allocation.c',
  'sys/rseq.c',
  'sys/pages.c',
  'sys/pci.c',
  'sys/poller.c',
  'sys/port_range.c',
  'sys/secret.c',
  'sys/service.c',
  'sys/spare_fds.c',
  'sys/thread.c',
  'device/batch.c',
  'device/dependency.c',
  'device/device.c',
  'device/ipc.c',
  'device/cuda/device.c',
  'device/cuda/driver.c',
  'device/cuda/ipc.c',
  'device/cuda/pointer.c',
  'device/host/copy.c',
  'device/host/ipc.c',
  'memory/plan.c',
  'memory/pool.c',
  'memory/pool_shared.c',
  'memory/reach.c',
  'memory/region.c',
  'worker/placement.c',
  'worker/request.c',
  'worker/sched.c',
  'worker/timer.c',
  'worker/walk.c',
  'worker/worker.c',
  'conn/admission.c',
  'conn/conn.c',
  'conn/connect.c',
  'conn/credit.c',
  'conn/delivery.c',
  'conn/epoch.c',
  'conn/fence.c',
  'conn/filter.c',
  'conn/handshake.c',
  'conn/inbox.c',
  'conn/initiator.c',
  'conn/inplace.c',
  'conn/lease_holder.c',
  'conn/lease_owner.c',
  'conn/link.c',
  'conn/metrics.c',
  'conn/peer_counts.c',
  'conn/notify.c',
  'conn/optional.c',
  'conn/progress.c',
  'conn/reconnect.c',
  'conn/removal.c',
  'conn/reply.c',
  'conn/request.c',
  'conn/reroute.c',
  'conn/retransmit.c',
  'conn/select.c',
  'conn/session.c',
  'conn/staging.c',
  'conn/staging_in.c',
  'conn/stats.c',
  'conn/submit.c',
  'conn/target.c',
  'conn/trim.c',
  'conn/window.c',
  'proto/frames.c',
  'proto/frames_target.c',
  'proto/mapped.c',
  'proto/one_copy.c',
  'proto/one_copy_target.c',
  'proto/packed.c',
  'proto/packed_target.c',
  'proto/rma.c',
  'core/access.c',
  'core/agent.c',
  'core/backend.c',
  'core/catalog.c',
  'core/classify.c',
  'core/descriptor.c',
  'core/devices.c',
  'core/estimate.c',
  'core/export.c',
  'core/import.c',
  'core/library.c',
  'core/notification.c',
  'core/own_tcp.c',
  'core/peer.c',
  'core/pools.c',
  'core/ports.c',
  'core/prepared.c',
  'core/probe.c',
  'core/progress.c',
  'core/protocols.c',
  'core/region_life.c',
  'core/registration.c',
  'core/revocation.c',
  'core/routing.c',
  'core/storage.c',
  'core/stripe.c',
  'core/watch.c',
  'core/xfer_create.c',
  'core/xfer_report.c',
  'core/xfer_run.c',
  'core/xfer_storage.c',
  'metadata/blob.c',
  'metadata/serials.c',
  'telemetry/config.c',
  'telemetry/prometheus.c',
  'telemetry/events.c',
  'telemetry/exposition.c',
  'telemetry/files.c',
  'telemetry/counters.c',
  'telemetry/peers.c',
  'telemetry/report.c',
  'telemetry/ring_file.c',
  'telemetry/scrape.c',
  'telemetry/telemetry.c',
  'telemetry/timeline.c',
  'backends/same_host/transport.c',
  'backends/same_host/folder.c',
  'backends/same_host/ring.c',
  'backends/same_host/segment.c',
  'backends/tcp/acceptor.c',
  'backends/tcp/backend.c',
  'backends/tcp/bulk.c',
  'backends/tcp/channel.c',
  'backends/tcp/failover.c',
  'backends/tcp/handshake.c',
  'backends/tcp/zerocopy.c',
  'backends/tcp/send.c',
  'backends/tcp/stats.c',
  'backends/tcp/stream.c',
)

subdir('device/cuda')
subdir('device/hip')
subdir('metadata/exchange')
subdir('storage')
subdir('spray')
subdir('backends/common')
subdir('backends/spray')

version_script = meson.current_source_dir() / 'kvferry.map'
kvferry = shared_library(
  'kvferry', library_sources, exchange_sources, kernel_sources, hip_sources, storage_sources,
  spray_engine_sources, spray_sources,
  c_args: '-DKVFERRY_VERSION="@0@"'.format(meson.project_version()),
  include_directories: internal_includes,
  dependencies: [system_deps, spray_headers, libfabric_headers],
  gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,--version-script=' + version_script,
  link_depends: version_script,
  soversion: 0,
  install: true,
  install_dir: library_dir,
)
kvferry_dep = declare_dependency(
  link_with: kvferry,
  include_directories: public_includes,
  dependencies: dependency('threads'),
)

# Plugins are built here, since the library looks for them beside itself.
subdir('backends/ucx')
plugins = []
if ucx_dep.found()
  plugins += shared_library(
    'kvferry_ucx', ucx_sources, 'base/codec.c', 'base/text.c', 'sys/identity.c', 'sys/pci.c',
    c_args: [
      '-DKVFERRY_ENABLE_RCACHE=@0@'.format(get_option('enable_rcache').to_int()),
      '-Dasm=__asm__',  # UCX's headers use the GNU keyword
    ],
    include_directories: internal_includes,
    dependencies: [kvferry_dep, ucx_dep],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
    install_rpath: ucx_rpath == '' ? '$ORIGIN' : '$ORIGIN:' + ucx_rpath,
  )
  plugins += shared_library(
    'kvferry_plugin_ucx', 'backends/ucx/loader.c',
    include_directories: internal_includes,
    dependencies: [kvferry_dep, system_deps],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
    install_rpath: '$ORIGIN',
  )
endif
subdir('backends/libfabric')
subdir('backends/file')
subdir('backends/obj')
other_plugins = {
  'posix': [[file_sources, 'backends/file/posix.c'], uring_dep, []],
  'gds': [[file_sources, gds_sources], uring_dep, '-DGDS_MT=0'],
  'gds_mt': [[file_sources, gds_sources], uring_dep, '-DGDS_MT=1'],
}
if has_obj
  other_plugins += {'obj': [obj_sources, [obj_deps, aws_profiles], []]}
endif
if has_libfabric
  other_plugins += {'libfabric': [libfabric_sources, libfabric_headers, []]}
endif
if has_aws
  plugins += executable(
    'kvferry-aws-credentials', fetcher_sources,
    include_directories: internal_includes,
    dependencies: [system_deps, aws_auth],
    install: true,
    install_dir: library_dir,
    install_rpath: aws_rpath,
  )
endif
foreach name, parts : other_plugins
  plugins += shared_library(
    'kvferry_plugin_' + name, parts[0],
    c_args: parts[2],
    include_directories: internal_includes,
    dependencies: [kvferry_dep, system_deps, parts[1]],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
    install_rpath: name == 'obj' and aws_rpath != '' ? '$ORIGIN:' + aws_rpath : '$ORIGIN',
  )
endforeach
subdir('metadata/etcd')
