# Each target sets up what it needs under build/; see docs/development.md.

MODEL ?= distilbert/distilgpt2

VENV := build/venv
PEER := build/nixl
VERBS_UCX := build/ucx
AWS := build/aws
NEW_LIBFABRIC := build/libfabric
BIN := $(VENV)/bin
MESON := PATH="$(CURDIR)/$(BIN):$$PATH" meson
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
VENV_INSTALL := flock $(VENV) $(BIN)/python $(PIP_INSTALL)
LOOPBACK := UCX_NET_DEVICES=lo KVFERRY_TCP_INTERFACES=lo KVFERRY_SPRAY_INTERFACES=lo \
	KVFERRY_LISTEN_ADDRESS=127.0.0.1,::1
# So that the tests meet the same number of workers on any machine.
TEST_ENV := $(LOOPBACK) KVFERRY_CPUS=2
WHEEL_UCX = $$($(BIN)/python -c 'import libucx; print(libucx.__path__[0])')

C_FILES := $(shell find $(wildcard benchmarks cli compat examples include python src tests) -name '*.[ch]')
# Folders are listed too, because removing a file changes only its folder.
PACKAGE_SOURCES := $(wildcard pyproject.toml meson.build meson.options) \
	$(shell find $(wildcard cli compat include python src) -name __pycache__ -prune -o -print)

# The sources are built many times over, often with the same flags. Meson finds ccache by itself
# unless CC is set.
export CCACHE_DIR ?= $(CURDIR)/build/ccache
export CCACHE_NOHASHDIR := 1
MESON_SETUP := CC="ccache gcc" $(MESON) setup
# Ninja may run Meson again, which must still find this Python.
COMPILE := PATH="$(CURDIR)/$(BIN):$$PATH" nice ninja --quiet -C

.PHONY: run demo test test-c test-python test-rdma test-rdma-ucx lint check-cycles format clean
.PHONY: c-test-setup python-test-setup rdma-test-setup
.DELETE_ON_ERROR:
# Only the tests' targets are safe with -j. Ninja would take make's job server for its own.
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif
unexport MAKEFLAGS

run: $(VENV)/.package
	$(BIN)/python examples/paged_kv_cache.py

demo: $(VENV)/.package $(VENV)/.demo
	$(BIN)/python examples/prefill_decode.py --model "$(MODEL)"

test: lint test-c test-python

test-c: c-test-setup
	$(TEST_ENV) UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
		$(MESON) test -C build/sanitize --print-errorlogs
	@scripts/cmocka-summary.sh build/sanitize
	$(TEST_ENV) $(MESON) test -C build/rcache --print-errorlogs --suite ucx_options
	@scripts/cmocka-summary.sh build/rcache

test-python: python-test-setup
	$(TEST_ENV) $(BIN)/python -m pytest tests

test-rdma: test-rdma-ucx

test-rdma-ucx: rdma-test-setup
	KVFERRY_SAME_HOST=0 UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1 tests/support/guest/guest.sh \
		sh -c 'build/rdma/tests/conformance/test_conformance rdma && build/rdma/tests/system/test_rdma'

lint: check-cycles
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/check_includes.py
	$(BIN)/python scripts/compile_once.py build/lint build/lint/once
	@printf '%s\n' $(filter %.c,$(C_FILES)) | \
		nice -n 19 xargs -n 4 -P "$$(nproc)" $(BIN)/clang-tidy --quiet -p build/lint/once

check-cycles: build/lint/.configured
	$(COMPILE) build/lint build.ninja
	$(COMPILE) build/lint $$($(BIN)/ninja -C build/lint -t targets all | grep -o '^src/[^:]*\.o\b')
	$(BIN)/python scripts/check_cycles.py build/lint

format: $(VENV)/.tools
	@$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

clean:
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

include $(wildcard make/*.mk)

# Set-up. Each hidden file records that a step succeeded.

c-test-setup: $(VENV)/.dev build/sanitize/.built build/rcache/.configured

python-test-setup: $(VENV)/.dev $(VENV)/.package $(PEER)/.installed
	scripts/system-packages.sh test namespaces

rdma-test-setup: build/rdma/.built build/guest/kernel

build/guest/kernel: tests/support/guest/kernel.sh
	scripts/system-packages.sh guest
	tests/support/guest/kernel.sh $@

# This one is never made, since only ninja knows what is out of date.
build/%/.built: build/%/.configured
	$(COMPILE) $(@D)

$(VENV)/.created $(PEER)/.created:
	scripts/system-packages.sh build
	scripts/venv.sh $(@D)
	@touch $@

$(VENV)/.package: $(VENV)/.created $(AWS)/.installed $(PACKAGE_SOURCES)
	$(VENV_INSTALL) --config-settings=setup-args=-Daws_path="$(CURDIR)/$(AWS)" .
	@touch $@

# Building and linting need not wait for torch's gigabytes.
$(VENV)/.tools: $(VENV)/.created pyproject.toml
	$(BIN)/python scripts/requirements.py dev | grep -v '^torch' >$(VENV)/tools.txt
	$(VENV_INSTALL) --requirement $(VENV)/tools.txt
	@touch $@

# Little of torch is ever imported, so compiling all of it is a waste.
$(VENV)/.dev: | $(VENV)/.tools
$(VENV)/.dev $(VENV)/.demo: $(VENV)/.%: $(VENV)/.created pyproject.toml
	$(BIN)/python scripts/requirements.py $* >$(VENV)/$*.txt
	$(VENV_INSTALL) --no-compile --requirement $(VENV)/$*.txt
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
# Unoptimised code keeps every line, and threads count at once.
build/coverage/.configured: OPTIONS = -Ducx_path="$(WHEEL_UCX)" -Doptimization=0 -Db_coverage=true \
	-Dc_args=-fprofile-update=atomic
build/rdma/.configured: OPTIONS = -Ducx_path="$(CURDIR)/$(VERBS_UCX)"
build/rdma/.configured: $(VERBS_UCX)/.installed

$(foreach name,lint sanitize rcache release coverage rdma,build/$(name)/.configured): \
		$(VENV)/.tools $(AWS)/.installed Makefile
	scripts/system-packages.sh test
	rm -rf $(@D)
	$(MESON_SETUP) $(@D) -Dbuildtype=debugoptimized -Dwerror=true -Dtests=true \
		-Ducx=enabled -Daws_path="$(CURDIR)/$(AWS)" $(OPTIONS)
	@touch $@
