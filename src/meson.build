internal_includes = [public_includes, include_directories('.')]
system_deps = [dependency('threads'), dependency('dl')]

library_sources = files(
  'base/codec.c',
  'base/error.c',
  'base/log.c',
  'base/options.c',
  'base/settings.c',
  'base/sized.c',
  'base/text.c',
  'base/toml.c',
  'sys/address.c',
  'sys/address_pairs.c',
  'sys/backing.c',
  'sys/cpus.c',
  'sys/fork.c',
  'sys/identity.c',
  'sys/interfaces.c',
  'sys/listener.c',
  'sys/mappings.c',
  'sys/pages.c',
  'sys/poller.c',
  'sys/secret.c',
  'sys/thread.c',
  'memory/copy.c',
  'memory/plan.c',
  'memory/region.c',
  'memory/cuda/batch.c',
  'memory/cuda/driver.c',
  'memory/cuda/gate.c',
  'memory/cuda/gpu.c',
  'memory/cuda/pointer.c',
  'memory/cuda/sharing.c',
  'metadata/blob.c',
  'relay/admission.c',
  'relay/allowance.c',
  'relay/copies.c',
  'relay/delivery.c',
  'relay/direct.c',
  'relay/fence.c',
  'relay/greeting.c',
  'relay/leases.c',
  'relay/loans.c',
  'relay/staging.c',
  'relay/inbox.c',
  'relay/initiator.c',
  'relay/job.c',
  'relay/link.c',
  'relay/liveness.c',
  'relay/losses.c',
  'relay/notes.c',
  'relay/outbox.c',
  'relay/packed.c',
  'relay/reconnect.c',
  'relay/removal.c',
  'relay/self.c',
  'relay/tally.c',
  'relay/target.c',
  'telemetry/config.c',
  'telemetry/endpoint.c',
  'telemetry/events.c',
  'telemetry/exposition.c',
  'telemetry/files.c',
  'telemetry/ledger.c',
  'telemetry/ring_file.c',
  'telemetry/scrape.c',
  'telemetry/telemetry.c',
  'core/agent.c',
  'core/backend.c',
  'core/catalog.c',
  'core/descriptor.c',
  'core/estimate.c',
  'core/export.c',
  'core/import.c',
  'core/library.c',
  'core/notification.c',
  'core/own_tcp.c',
  'core/peer.c',
  'core/placement.c',
  'core/prepared.c',
  'core/probe.c',
  'core/progress.c',
  'core/region_life.c',
  'core/registration.c',
  'core/revocation.c',
  'core/routing.c',
  'core/spread.c',
  'core/storage.c',
  'core/survey.c',
  'core/worker.c',
  'core/xfer_create.c',
  'core/xfer_run.c',
  'core/xfer_storage.c',
  'backends/same_host/carrier.c',
  'backends/same_host/ring.c',
  'backends/same_host/segment.c',
  'backends/tcp/backend.c',
  'backends/tcp/handshake.c',
  'backends/tcp/lending.c',
  'backends/tcp/send.c',
  'backends/tcp/stream.c',
)

subdir('memory/cuda')
subdir('metadata/exchange')
subdir('storage')
subdir('spray')
subdir('backends/spray')

version_script = meson.current_source_dir() / 'kvferry.map'
kvferry = shared_library(
  'kvferry', library_sources, exchange_sources, kernel_sources, storage_sources,
  spray_engine_sources, spray_sources,
  c_args: '-DKVFERRY_VERSION="@0@"'.format(meson.project_version()),
  include_directories: internal_includes,
  dependencies: [system_deps, spray_headers],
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
    'kvferry_ucx', ucx_sources, 'base/codec.c', 'base/text.c', 'sys/identity.c',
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
    dependencies: [kvferry_dep, system_deps],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
    install_rpath: '$ORIGIN',
  )
endif
subdir('files')
subdir('backends/gds')
subdir('backends/obj')
storage_plugins = {
  'posix': [[file_sources, 'backends/posix/plugin.c'], uring_dep],
  'gds': [[file_sources, gds_sources, 'backends/gds/plugin.c'], uring_dep],
  'gds_mt': [[file_sources, gds_sources, 'backends/gds/plugin_mt.c'], uring_dep],
}
if has_obj
  storage_plugins += {'obj': [obj_sources, obj_deps]}
endif
foreach name, parts : storage_plugins
  plugins += shared_library(
    'kvferry_plugin_' + name, parts[0],
    include_directories: internal_includes,
    dependencies: [kvferry_dep, system_deps, parts[1]],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
    install_rpath: '$ORIGIN',
  )
endforeach
subdir('metadata/etcd')
summary('UCX backend', ucx_dep.found(), bool_yn: true)
