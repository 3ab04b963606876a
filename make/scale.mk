# Growth with size, and a small request beside a large one; see docs/reliability.md.

.PHONY: bench-scale

bench-scale: $(VENV)/.package
	PYTHONPATH=benchmarks $(BIN)/python -m scale
