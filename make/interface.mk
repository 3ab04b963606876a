# Records additions to the public interface in tests/interface/baselines. It refuses a break.

.PHONY: baselines

baselines: $(VENV)/.package $(VENV)/.dev
	$(BIN)/python tests/interface/baselines.py
