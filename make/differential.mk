# tests/python/differential runs NIXL itself beside kvferry, and the distribution in compat/nixl beside both.

python-test-setup: $(PEER)/.installed build/alias/.installed

# In a folder of its own, so that `import nixl` keeps failing in the virtual environment.
build/alias/.installed: $(VENV)/.created $(shell find compat/nixl -name __pycache__ -prune -o -print)
	rm -rf $(@D)
	$(BIN)/python $(PIP_INSTALL) --no-deps --target $(@D) ./compat/nixl
	@touch $@
