# Records additions to the public interface in tests/python/interface/baselines. It refuses a break.

.PHONY: baselines

baselines: $(VENV)/.package $(VENV)/.dev
	$(BIN)/python tests/python/interface/baselines.py
