# The tests of the storage backends; see docs/storage.md.

SEAWEED := build/seaweedfs/.installed

c-test-setup python-test-setup test-packaging test-client-lmcache: $(SEAWEED)
python-test-setup: build/fake_cuda/libcufile.so.0

# 4.18 makes the first write to a new server wait a quarter of a minute.
$(SEAWEED): scripts/conda-install.sh
	scripts/conda-install.sh $(@D) seaweedfs=4.09
	@touch $@

$(AWS)/.installed: scripts/conda-install.sh
	scripts/conda-install.sh $(@D) aws-c-auth=1.0
	@touch $@

build/fake_cuda/libcufile.so.0: build/fake_cuda/libcuda.so.1 src/backends/file/cufile.h
	$(BIN)/ninja -C build/release tests/support/fake_cuda/libcufile.so.0
	install build/release/tests/support/fake_cuda/libcufile.so.0 $@
