#!/usr/bin/env bash
# Prints cmocka's counts from the last `meson test`, which by itself counts only programs.
# Usage: cmocka-summary.sh BUILD_DIRECTORY
source "$(dirname "$0")/common.sh"

log=${1:?usage: cmocka-summary.sh BUILD_DIRECTORY}/meson-logs/testlog.txt

# Meson also succeeds when no test matches the suite that it was given.
grep -q '^\[  PASSED  \]' "$log" || die "no cmocka test ran, according to $log"
awk '/^test:/ { name = $NF } /^\[ +(PASSED|SKIPPED) +\] .*test\(s\)/ { print $0, name }' "$log"
