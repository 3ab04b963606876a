# The benchmark and the demo on a leaf-spine network of namespaces; see docs/development.md.

BACKEND ?= SPRAY
FABRIC := PYTHONPATH=benchmarks $(BIN)/python -m fabric

.PHONY: bench-fabric demo-fabric fabric-tools

bench-fabric: fabric-tools $(VENV)/.package $(VENV)/.demo $(VENV)/.plots $(PEER)/.installed
	rm -f build/fabric.json
	$(FABRIC) transfers --peer $(PEER)/bin/python
	$(FABRIC) first-token --peer $(PEER)/bin/python --model "$(MODEL)"
	$(FABRIC) plot
	$(FABRIC) report

demo-fabric: fabric-tools $(VENV)/.package $(VENV)/.demo
	$(FABRIC) demo --backend "$(BACKEND)" --model "$(MODEL)"

python-test-setup: fabric-tools

# Set-up.

fabric-tools:
	scripts/system-packages.sh namespaces fabric

$(VENV)/.plots: $(VENV)/.created pyproject.toml
	$(BIN)/python scripts/requirements.py plots >$(VENV)/plots.txt
	$(VENV_INSTALL) --requirement $(VENV)/plots.txt
	@touch $@
