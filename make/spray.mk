# SPRAY's simulator, and its verbs wire in the Soft-RoCE guest; see docs/spray.md.

.PHONY: simulate test-rdma-spray

simulate: build/release/.configured
	$(BIN)/ninja -C build/release tests/spray/test_spray_control
	build/release/tests/spray/test_spray_control

test-c: fabric-tools

test-rdma: test-rdma-spray

test-rdma-spray: build/rdma/.configured
	$(MESON) compile -C build/rdma
	tests/rdma/guest.sh tests/spray/rails.sh tests/spray/run-rdma.sh build/rdma
