# The copy kernel's PTX, and the check of our CUDA declarations. Neither needs a toolkit or a GPU.

NVIDIA := build/nvidia
# The compiler is as old as the oldest driver that we support, which must accept its PTX.
NVIDIA_PACKAGES := nvidia-cuda-nvrtc-cu12==12.0.140 nvidia-cuda-runtime==13.0.96 \
	nvidia-cufile==1.20.1.14
COMPILE_KERNEL := $(BIN)/python scripts/compile_kernel.py $(NVIDIA)/nvidia/cuda_nvrtc/lib

.PHONY: ptx check-ptx check-cuda-h

lint: check-ptx check-cuda-h

ptx: $(NVIDIA)/.installed
	$(COMPILE_KERNEL)

check-ptx: $(NVIDIA)/.installed
	$(COMPILE_KERNEL) --check

check-cuda-h: $(NVIDIA)/.installed
	gcc -fsyntax-only -Werror -Iinclude -Isrc -isystem $(NVIDIA)/nvidia/cu13/include \
		-x c tests/support/fake_cuda/declarations.h tests/support/fake_cuda/cufile/declarations.h

$(NVIDIA)/.installed: $(VENV)/.created make/kernel.mk
	rm -rf $(@D)
	$(BIN)/python $(PIP_INSTALL) --no-deps --target $(@D) $(NVIDIA_PACKAGES)
	@touch $@
