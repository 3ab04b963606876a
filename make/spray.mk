# SPRAY in the simulator, in the Soft-RoCE guest and on loopback; see docs/spray.md.

.PHONY: simulate bench-spray-loopback test-rdma-spray

simulate: build/release/.configured
	$(BIN)/ninja -C build/release tests/spray/test_spray_control
	build/release/tests/spray/test_spray_control

c-test-setup: fabric-tools

test-rdma: test-rdma-spray

test-rdma-spray: rdma-test-setup
	tests/rdma/guest.sh tests/spray/rails.sh tests/spray/run-rdma.sh build/rdma

bench-spray-loopback: $(VENV)/.package
	$(BIN)/python benchmarks/spray_loopback.py
