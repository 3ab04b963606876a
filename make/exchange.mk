# The tests of metadata exchange start a real etcd.
c-test-setup python-test-setup: build/etcd/.installed

build/etcd/.installed: tests/exchange/etcd.sh
	tests/exchange/etcd.sh $(@D)
	@touch $@
