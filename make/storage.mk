# The tests and benchmarks of the storage backends; see docs/storage.md.

SEAWEED := build/seaweedfs/.installed

.PHONY: bench-storage

c-test-setup python-test-setup test-packaging test-client-lmcache: $(SEAWEED)
python-test-setup: build/standin/libcufile.so.0

bench-storage: $(VENV)/.package $(PEER)/.installed build/release/.configured
	$(MESON) compile -C build/release storage_limits
	$(BIN)/python benchmarks/storage.py --peer $(PEER)/bin/python \
		--limits build/release/benchmarks/storage_limits $(BENCH_OPTIONS)

# 4.18 makes the first write to a new server wait a quarter of a minute.
$(SEAWEED): scripts/conda-install.sh
	scripts/conda-install.sh $(@D) seaweedfs=4.09
	@touch $@

build/standin/libcufile.so.0: build/standin/libcuda.so.1 src/backends/gds/cufile.h
	$(BIN)/ninja -C build/release tests/standin/libcufile.so.0
	install build/release/tests/standin/libcufile.so.0 $@
