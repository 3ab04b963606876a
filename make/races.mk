# The concurrency tests under ThreadSanitizer; see docs/development.md.

.PHONY: test-races

test: test-races

# GCC 12's runtime cannot start where the kernel randomises addresses by more than 28 bits.
test-races: build/races/.configured
	$(LOOPBACK) TSAN_OPTIONS=halt_on_error=1 PATH="$(CURDIR)/$(BIN):$$PATH" \
		$$(setarch -R true 2>/dev/null && echo setarch -R) \
		meson test -C build/races --print-errorlogs --suite races
	@scripts/cmocka-summary.sh build/races

# Set-up.

build/races/.configured: $(VENV)/.tools make/races.mk
	scripts/system-packages.sh test
	rm -rf $(@D)
	$(MESON_SETUP) $(@D) -Dbuildtype=debug -Dtests=true -Ducx=enabled \
		-Ducx_path="$(WHEEL_UCX)" -Db_sanitize=thread
	@touch $@
