# SPRAY in the simulator and in the Soft-RoCE guest; see docs/spray.md.

.PHONY: simulate test-rdma-spray

simulate: build/release/.configured
	$(BIN)/ninja -C build/release tests/unit/spray/test_spray_control
	build/release/tests/unit/spray/test_spray_control

c-test-setup: fabric-tools

test-rdma: test-rdma-spray

test-rdma-spray: rdma-test-setup
	tests/support/guest/guest.sh tests/support/guest/rails.sh tests/system/run-spray-rdma.sh build/rdma
