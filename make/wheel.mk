# The release wheels and their tests; see docs/install.md.

RELEASE := build/wheel
RELEASE_BIN := $(RELEASE)/venv/bin
RELEASE_LIBRARIES := $(RELEASE)/libraries
RELEASE_PYTHON := PATH="$(CURDIR)/$(RELEASE_BIN):$$PATH" python

.PHONY: wheel test-packaging test-rdma-wheel

wheel: $(RELEASE)/venv/.installed $(RELEASE_LIBRARIES)/.installed
	rm -rf $(RELEASE)/plain dist/kvferry-*.whl dist/nixl-*.whl
	PKG_CONFIG_PATH="$(CURDIR)/$(RELEASE_LIBRARIES)/lib/pkgconfig" $(RELEASE_PYTHON) -m build \
		--quiet --wheel --no-isolation --skip-dependency-check --outdir $(RELEASE)/plain \
		-Csetup-args=-Dall_parts=true -Csetup-args=-Ducx_path="$(CURDIR)/$(RELEASE_LIBRARIES)" \
		-Csetup-args=-Daws_path="$(CURDIR)/$(RELEASE_LIBRARIES)"
	$(RELEASE_PYTHON) scripts/release/bundle.py $(RELEASE)/plain/*.whl $(RELEASE_LIBRARIES) dist
	$(RELEASE_PYTHON) -m build --quiet --wheel --outdir dist compat/nixl

test-packaging: wheel $(VENV)/.dev $(PEER)/.installed build/etcd/.installed
	scripts/system-packages.sh test namespaces
	$(BIN)/python -m pytest tests/system/packaging -m slow

test-rdma: test-rdma-wheel

test-rdma-wheel: wheel $(VENV)/.dev build/guest/kernel
	$(BIN)/python -m pytest tests/system/packaging -m guest

# Set-up.

$(RELEASE)/venv/.installed: pyproject.toml
	scripts/system-packages.sh build
	scripts/venv.sh $(@D)
	$(RELEASE_BIN)/python scripts/requirements.py release >$(@D)/release.txt
	$(RELEASE_BIN)/python $(PIP_INSTALL) --requirement $(@D)/release.txt
	@touch $@

$(RELEASE_LIBRARIES)/.installed: scripts/conda-ucx.sh make/wheel.mk
	scripts/conda-ucx.sh $(@D) aws-c-auth=1.0 jansson liburing xxhash
	@touch $@
