# libFuzzer on our own parsers; see docs/development.md.

FUZZERS ?= metadata frames spray_packets spray_engine listener_messages wire_replies \
	etcd_replies s3_replies options
FUZZ_SECONDS ?= 60
FUZZ_FLAGS ?=

.PHONY: fuzz test-fuzz

test: test-fuzz

test-fuzz: FUZZ_SECONDS = 1
test-fuzz: FUZZ_FLAGS = -seed=1
fuzz test-fuzz: build/fuzz/.configured
	$(COMPILE) build/fuzz $(FUZZERS:%=tests/fuzz/fuzz_%)
	@printf 'build/fuzz/tests/fuzz/fuzz_%s\n' $(FUZZERS) | \
		xargs -I {} -P "$$(nproc)" tests/fuzz/run.sh {} $(FUZZ_SECONDS) $(FUZZ_FLAGS)

# Set-up. Unoptimised, it builds in half the time and no comparison is folded away.

build/fuzz/.configured: $(VENV)/.tools make/fuzz.mk
	scripts/system-packages.sh test fuzz
	rm -rf $(@D)
	CC=clang $(MESON) setup $(@D) -Dbuildtype=debug -Dtests=true -Ducx=disabled -Db_lundef=false \
		-Db_sanitize=address,undefined -Dc_args=-fsanitize=fuzzer-no-link
	@touch $@
