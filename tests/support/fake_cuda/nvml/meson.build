# UCX loads its CUDA modules only where it finds NVML too. This has a folder of its own, since they
# leak a few bytes in a process without a CUDA context, which would fail tests of host memory.
fake_nvml = shared_library('nvidia-ml', 'nvml.c', soversion: 1)
fake_cuda_with_nvml_dirs = [fake_cuda_dir, meson.current_build_dir()]
