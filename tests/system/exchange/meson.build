test_listener = executable('test_listener', 'test_listener.c', 'node.c', kwargs: test_program)
test('listener', test_listener, suite: 'exchange', timeout: 600)

test_addresses = executable('test_addresses', 'test_addresses.c', 'node.c', export_dynamic: true,
                            kwargs: test_program)
test('addresses', test_addresses, suite: 'exchange', timeout: 600)

# The servers need torch in this Python, and etcd from `make build/etcd/.installed`.
test_store = executable('test_store', 'test_store.c', 'node.c', kwargs: test_program)
servers = [find_program('python3').full_path(), store_servers_script]
stores = ['tcpstore', 'tcpstore_legacy']
if etcd_module.length() > 0
  stores += 'etcd'
endif
foreach store : stores
  test(store, test_store, args: [servers, store], env: {'KVFERRY_PLUGIN_DIR': etcd_build_dir},
       suite: 'exchange', depends: etcd_module, timeout: 900)
endforeach

test_waiting = executable('test_waiting', 'test_waiting.c', 'node.c', '../../unit/scripted/transport.c',
                          '../../unit/scripted/stage.c', export_dynamic: true, kwargs: test_program)
test('waiting', find_program('python3'),
     args: [store_servers_script, 'tcpstore', test_waiting, scripted_plugin],
     suite: 'exchange', timeout: 600)
