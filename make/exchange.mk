# The tests of metadata exchange start a real etcd.
c-test-setup python-test-setup: build/etcd/.installed

build/etcd/.installed: tests/support/etcd.sh
	tests/support/etcd.sh $(@D)
	@touch $@
