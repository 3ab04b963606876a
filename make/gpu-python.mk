# The stand-in CUDA driver without sanitizers, for tests that load it into Python or the command.

python-test-setup: build/standin/libcuda.so.1

build/standin/libcuda.so.1: build/release/.configured $(shell find tests/standin src/memory/cuda)
	$(BIN)/ninja -C build/release tests/standin/libcuda.so.1 tests/standin/nvml/libnvidia-ml.so.1
	install -D -t $(@D) $(addprefix build/release/tests/standin/,nvml/libnvidia-ml.so.1 libcuda.so.1)
