# LIBFABRIC on conda-forge's libfabric, and in the Soft-RoCE guest; see docs/libfabric.md.

.PHONY: test-rdma-libfabric

c-test-setup python-test-setup: $(NEW_LIBFABRIC)/.installed

test-rdma: test-rdma-libfabric

test-rdma-libfabric: rdma-test-setup
	tests/support/guest/guest.sh tests/conformance/run-libfabric-rdma.sh build/rdma

# Set-up.

$(NEW_LIBFABRIC)/.installed:
	scripts/conda-install.sh $(@D) libfabric=2.6
	@touch $@
