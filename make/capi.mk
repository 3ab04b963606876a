# tests/system/capi compares our exports with those of the library in NIXL's wheel.
python-test-setup: $(PEER)/.installed
