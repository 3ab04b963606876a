# The conformance suite on the stand-in's GPU memory, staged over Soft-RoCE.

.PHONY: test-rdma-gpu

test-rdma: test-rdma-gpu

test-rdma-gpu: rdma-test-setup
	tests/rdma/guest.sh tests/c/conformance/run-rdma.sh build/rdma
