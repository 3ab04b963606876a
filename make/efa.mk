# The fake EFA provider without sanitizers, for tests that load it into Python.

python-test-setup: build/fake_efa/libfabric.so.1

build/fake_efa/libfabric.so.1: $(wildcard tests/support/fake_efa/*) src/backends/common/libfabric.h
	mkdir -p $(@D)
	$(CC) -std=c11 -D_GNU_SOURCE -O2 -shared -fPIC -fvisibility=hidden -Iinclude -Isrc -o $@ \
		$(filter-out %/on_p5.c,$(filter %.c,$^))
