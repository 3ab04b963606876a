"""Shuffled 32 KiB blocks in GPU memory, beside what the CUDA driver achieves alone."""
