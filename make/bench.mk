# The benchmarks; see docs/performance.md. BENCH_OPTIONS is passed to the runner.

MOONCAKE := build/mooncake
BENCH := $(BIN)/python -m benchmarks
# Only a complete run redraws the manual's plots.
BENCH_RUN = $(or $(BENCH_OPTIONS),--plot docs/images)
BENCH_SUITES := bench-speed bench-spray-loopback bench-libfabric bench-storage bench-scale bench-fabric

.PHONY: bench $(BENCH_SUITES)

bench:
	MAKEFLAGS="$(MAKEFLAGS)" $(MAKE) --keep-going $(BENCH_SUITES) simulate

$(BENCH_SUITES): $(VENV)/.package

bench-speed: $(VENV)/.plots $(PEER)/.installed $(MOONCAKE)/.installed build/release/.configured
	scripts/system-packages.sh namespaces
	$(MESON) compile -C build/release limits posting kvferry_ucx kvferry_plugin_ucx
	$(BENCH) speed --nixl $(PEER)/bin/python --mooncake $(MOONCAKE)/bin/python $(BENCH_RUN)

bench-spray-loopback:
	$(BENCH) spray $(BENCH_OPTIONS)

bench-libfabric: $(NEW_LIBFABRIC)/.installed build/release/.configured
	$(MESON) compile -C build/release libfabric_limits
	LD_LIBRARY_PATH="$(CURDIR)/$(NEW_LIBFABRIC)/lib" $(BENCH) libfabric $(BENCH_OPTIONS); newest=$$?; \
		$(BENCH) libfabric --results build/bench/libfabric-system.json $(BENCH_OPTIONS) && exit $$newest

bench-storage: $(PEER)/.installed build/release/.configured
	$(MESON) compile -C build/release storage_limits
	$(BENCH) storage --nixl $(PEER)/bin/python $(BENCH_OPTIONS)

bench-scale:
	$(BENCH) scale $(BENCH_OPTIONS)

bench-fabric: fabric-tools $(VENV)/.demo $(VENV)/.plots $(PEER)/.installed build/release/.configured
	$(MESON) compile -C build/release delay_line
	$(BENCH) fabric --nixl $(PEER)/bin/python --model "$(MODEL)" $(BENCH_RUN)

# Set-up.

$(MOONCAKE)/.installed:
	scripts/system-packages.sh build mooncake
	scripts/venv.sh $(@D)
	$(@D)/bin/python $(PIP_INSTALL) mooncake-transfer-engine-non-cuda==0.3.13.post1 numpy
	@touch $@

$(VENV)/.plots: $(VENV)/.created pyproject.toml
	$(BIN)/python scripts/requirements.py plots >$(VENV)/plots.txt
	$(VENV_INSTALL) --requirement $(VENV)/plots.txt
	@touch $@
