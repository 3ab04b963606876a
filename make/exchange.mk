# The tests of metadata exchange start a real etcd.
test-c test-python: build/etcd/.installed

build/etcd/.installed: tests/exchange/etcd.sh
	tests/exchange/etcd.sh $(@D)
	@touch $@
