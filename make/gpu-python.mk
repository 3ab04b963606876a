# The stand-in CUDA driver without sanitizers, for tests that load it into Python or the command.

python-test-setup: build/standin/libcuda.so.1

# The empty file hides a real NVML. With one, UCX loads its CUDA module, which needs calls that the
# stand-in lacks.
build/standin/libcuda.so.1: build/release/.configured $(shell find tests/standin src/memory/cuda)
	$(BIN)/ninja -C build/release tests/standin/libcuda.so.1
	install -D build/release/tests/standin/libcuda.so.1 $@
	touch $(@D)/libnvidia-ml.so.1
