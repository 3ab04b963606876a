# The quick tests, their coverage, and the conformance suite on any backend; see docs/development.md.

# Beside the unit tests. Together they reach most of the core.
CHECK_RUNS := tcp4 self posix gpu_rma gpu_dependencies gpu_ipc fleet_shared_memory secret
CHECK = units=$$($(BIN)/python scripts/list_unit_tests.py $(<D)) && \
	$(TEST_ENV) $(MESON) test -C $(<D) --no-rebuild --print-errorlogs $(CHECK_RUNS) $$units

.PHONY: check coverage conformance

check: build/sanitize/.built
	$(CHECK)

coverage: build/coverage/.built
	find build/coverage -name '*.gcda' -delete
	$(CHECK)
	$(BIN)/python scripts/check_coverage.py build/coverage

conformance: build/release/.built
	build/release/tests/conformance/test_conformance --backend "$(BACKEND)"
