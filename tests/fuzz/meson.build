# The fuzzers link only where make/fuzz.mk has configured the build. Elsewhere they are just linted.
source_dir = meson.project_source_root() / 'src'
conversation = {'sources': ['conversation.c'], 'wrapped': ['clock_gettime', 'getrandom']}

fuzzers = {
  'listener_messages': {},
  'metadata': {},
  'options': {},
  'frames': conversation + {'wrapped': conversation['wrapped'] + ['kvf_link_receive', 'recv']},
  'spray_engine': {},
  'spray_packets': {'sources': conversation['sources'] + ['fake_nics.c'],
                    'wrapped': conversation['wrapped'] + ['udp_open', 'verbs_load', 'verbs_may_lock']},
  'wire_replies': {'wrapped': ['connect', 'ppoll', 'recv', 'send']},
}
if etcd_module.length() > 0
  fuzzers += {'etcd_replies': {'objects': etcd_module[0].extract_objects('etcd.c', 'gateway.c'),
                               'dependencies': etcd_deps}}
endif
if has_obj
  fuzzers += {'s3_replies': {'sources': [source_dir / 'backends/obj/response.c', source_dir / 'backends/obj/checksum.c',
                                         source_dir / 'backends/obj/crc.c'], 'dependencies': obj_deps}}
endif

fuzz_support = static_library('fuzz_support', 'fuzz.c', 'tamper.c',
                              include_directories: internal_includes, build_by_default: false)
foreach name, parts : fuzzers
  link_args = ['-fsanitize=fuzzer']
  foreach symbol : parts.get('wrapped', [])
    link_args += '-Wl,--wrap=' + symbol
  endforeach
  executable(
    'fuzz_' + name, name + '.c', parts.get('sources', []),
    objects: [kvferry.extract_all_objects(recursive: true), parts.get('objects', [])],
    include_directories: internal_includes,
    dependencies: [system_deps, spray_headers, parts.get('dependencies', [])],
    link_whole: fuzz_support,
    link_args: link_args,
    build_by_default: false,
  )
endforeach
