# The demo and the tests on a leaf-spine network of namespaces; see docs/performance.md.

BACKEND ?= SPRAY

.PHONY: demo-fabric fabric-tools

demo-fabric: fabric-tools $(VENV)/.package $(VENV)/.demo
	$(BIN)/python -m benchmarks.fabric.demo --backend "$(BACKEND)" --model "$(MODEL)"

python-test-setup: fabric-tools

# Set-up.

fabric-tools:
	scripts/system-packages.sh namespaces fabric
