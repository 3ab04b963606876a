# The published benchmarks; see docs/performance.md.

MOONCAKE := build/mooncake
SPEED := PYTHONPATH=benchmarks $(BIN)/python -m speed

.PHONY: bench bench-speed

bench:
	MAKEFLAGS="$(MAKEFLAGS)" $(MAKE) --keep-going bench-speed bench-spray-loopback bench-storage \
		bench-scale bench-fabric simulate

bench-speed: $(VENV)/.package $(VENV)/.plots $(PEER)/.installed $(MOONCAKE)/.installed \
		build/release/.configured
	scripts/system-packages.sh namespaces
	$(MESON) compile -C build/release limits posting kvferry_ucx kvferry_plugin_ucx
	rm -f build/bench.json
	$(SPEED) measure --nixl $(PEER)/bin/python --mooncake $(MOONCAKE)/bin/python
	$(SPEED) plot
	$(SPEED) report

# Set-up.

$(MOONCAKE)/.installed:
	scripts/system-packages.sh build mooncake
	scripts/venv.sh $(@D)
	$(@D)/bin/python $(PIP_INSTALL) mooncake-transfer-engine-non-cuda==0.3.13.post1 numpy
	@touch $@
