# The front door. Each target sets up what it needs under build/; see docs/development.md.

MODEL ?= distilbert/distilgpt2

VENV := build/venv
PEER := build/nixl
VERBS_UCX := build/ucx
BIN := $(VENV)/bin
MESON := PATH="$(CURDIR)/$(BIN):$$PATH" meson
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
LOOPBACK := UCX_NET_DEVICES=lo KVFERRY_TCP_INTERFACES=lo KVFERRY_SPRAY_INTERFACES=lo \
	KVFERRY_LISTEN_ADDRESS=127.0.0.1,::1
WHEEL_UCX = $$($(BIN)/python -c 'import libucx; print(libucx.__path__[0])')

C_FILES := $(shell find $(wildcard benchmarks cli compat examples include python src tests) -name '*.[ch]')
# Folders are listed too, because removing a file changes only its folder.
PACKAGE_SOURCES := $(wildcard pyproject.toml meson.build meson.options) \
	$(shell find $(wildcard cli compat include python src) -name __pycache__ -prune -o -print)

.PHONY: run demo bench test test-c test-python test-rdma lint format clean
.DELETE_ON_ERROR:
# The targets share one virtual environment. Ninja and clang-tidy use every core by themselves.
.NOTPARALLEL:

run: $(VENV)/.package
	$(BIN)/python examples/paged_kv_cache.py

demo: $(VENV)/.package $(VENV)/.demo
	$(BIN)/python examples/prefill_decode.py --model "$(MODEL)"

bench: $(VENV)/.package $(PEER)/.installed build/release/.configured
	$(MESON) compile -C build/release limits
	$(BIN)/python benchmarks/speed.py --peer $(PEER)/bin/python
	build/release/benchmarks/limits
	$(BIN)/python benchmarks/marks.py --peer $(PEER)/bin/python

test: lint test-c test-python

test-c: build/sanitize/.configured build/rcache/.configured
	$(LOOPBACK) UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
		$(MESON) test -C build/sanitize --print-errorlogs
	@scripts/cmocka-summary.sh build/sanitize
	$(LOOPBACK) $(MESON) test -C build/rcache --print-errorlogs --suite ucx_options --suite benchmarks
	@scripts/cmocka-summary.sh build/rcache

test-python: $(VENV)/.package $(VENV)/.dev $(PEER)/.installed
	scripts/system-packages.sh test namespaces
	$(LOOPBACK) $(BIN)/python -m pytest tests

test-rdma: build/rdma/.configured
	$(MESON) compile -C build/rdma
	KVFERRY_SAME_HOST=0 UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1 tests/rdma/guest.sh \
		sh -c 'build/rdma/tests/c/test_conformance rdma && build/rdma/tests/c/test_rdma'

lint: build/lint/.configured
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/check_includes.py
	$(BIN)/ninja -C build/lint build.ninja
	@printf '%s\n' $(filter %.c,$(C_FILES)) | \
		xargs -n 4 -P "$$(nproc)" $(BIN)/clang-tidy --quiet -p build/lint

format: $(VENV)/.dev
	@$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

clean:
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

include $(wildcard make/*.mk)

# Set-up. Each hidden file records that a step succeeded.

$(VENV)/.created $(PEER)/.created:
	scripts/system-packages.sh build
	scripts/venv.sh $(@D)
	@touch $@

$(VENV)/.package: $(VENV)/.created $(PACKAGE_SOURCES)
	$(BIN)/python $(PIP_INSTALL) .
	@touch $@

$(VENV)/.dev $(VENV)/.demo: $(VENV)/.%: $(VENV)/.created pyproject.toml
	$(BIN)/python scripts/requirements.py $* >$(VENV)/$*.txt
	$(BIN)/python $(PIP_INSTALL) --requirement $(VENV)/$*.txt
	@touch $@

# NIXL's dependencies are gigabytes of CUDA and torch, which host memory does not need.
# Its EFA module loads the host's libefa, and with it a second libnl, which crashes at exit.
$(PEER)/.installed: $(PEER)/.created
	$(PEER)/bin/python $(PIP_INSTALL) --no-deps 'nixl==1.5.*' 'nixl-cu12==1.5.*' numpy
	rm -f $(PEER)/lib/python*/site-packages/nixl_cu12.libs/ucx/libuct_ib_efa.*
	@touch $@

$(VERBS_UCX)/.installed: scripts/conda-ucx.sh
	scripts/conda-ucx.sh $(@D)
	@touch $@

build/lint/.configured: OPTIONS = -Ducx_path="$(WHEEL_UCX)" -Dpython=true
build/sanitize/.configured: OPTIONS = -Ducx_path="$(WHEEL_UCX)" -Db_sanitize=address,undefined
build/rcache/.configured: OPTIONS = -Ducx_path="$(WHEEL_UCX)" -Denable_rcache=true
build/release/.configured: OPTIONS = -Ducx_path="$(WHEEL_UCX)" -Doptimization=3
build/rdma/.configured: OPTIONS = -Ducx_path="$(CURDIR)/$(VERBS_UCX)"
build/rdma/.configured: $(VERBS_UCX)/.installed

$(foreach name,lint sanitize rcache release rdma,build/$(name)/.configured): $(VENV)/.dev Makefile
	scripts/system-packages.sh test
	rm -rf $(@D)
	CC=gcc $(MESON) setup $(@D) -Dbuildtype=debugoptimized -Dwerror=true -Dtests=true \
		-Ducx=enabled $(OPTIONS)
	@touch $@
