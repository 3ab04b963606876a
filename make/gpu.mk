# The tests and benchmarks on a real GPU; see docs/gpu.md.

GPU_BUNDLE := build/gpu-bundle
GPU_TARGETS := cli/kvferry benchmarks/gpu_transfer tests/conformance/test_conformance tests/system/gpu/test_gpu \
	src/libkvferry.so.0 src/libkvferry_ucx.so src/libkvferry_plugin_ucx.so tests/support/fake_cuda/libcuda.so.1 \
	$(foreach name,posix gds gds_mt,src/libkvferry_plugin_$(name).so) tests/support/fake_cuda/libcufile.so.0

# A Python with torch, numpy and pytest; and optionally one with NIXL, to measure beside kvferry.
GPU_PYTHON ?= python3
GPU_PEER ?=
# 1 rehearses on the fake driver, which shows nothing about a GPU.
GPU_REHEARSAL ?= 0

.PHONY: gpu-bundle test-gpu

gpu-bundle: $(VENV)/.package build/release/.configured
	$(BIN)/ninja -C build/release $(GPU_TARGETS)
	scripts/gpu-bundle.sh build/release "$$(dirname "$(WHEEL_UCX)")" $(GPU_BUNDLE) $(GPU_TARGETS)

# No prerequisites: it looks for a GPU before any set-up, and a carried bundle's dates mean nothing.
test-gpu:
	@test "$(GPU_REHEARSAL)" = 1 || "$(GPU_PYTHON)" -m benchmarks.gpu.driver
	@test -d $(GPU_BUNDLE) || $(MAKE) gpu-bundle
	@GPU_PYTHON="$(GPU_PYTHON)" GPU_PEER="$(GPU_PEER)" GPU_REHEARSAL="$(GPU_REHEARSAL)" \
		scripts/test-gpu.sh $(GPU_BUNDLE)
