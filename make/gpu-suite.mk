# The conformance suite on the fake driver's GPU memory, staged over Soft-RoCE.

.PHONY: test-rdma-gpu

test-rdma: test-rdma-gpu

test-rdma-gpu: rdma-test-setup
	tests/support/guest/guest.sh tests/conformance/run-rdma.sh build/rdma
