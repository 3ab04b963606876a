#!/usr/bin/env bash
# Replays a fuzzer's committed findings, and then fuzzes on from the corpus that earlier runs left.
# Usage: run.sh PROGRAM SECONDS [LIBFUZZER_FLAG...]
set -euo pipefail

program=${1:?usage: run.sh PROGRAM SECONDS [LIBFUZZER_FLAG...]}
seconds=${2:?usage: run.sh PROGRAM SECONDS [LIBFUZZER_FLAG...]}
name=${program##*/fuzz_}
work=$(dirname "$program")/runs/$name
findings=$(dirname "$0")/findings/$name
mkdir -p "$work/corpus"
[[ -d $findings ]] || findings=

status=0
UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 "$program" -max_total_time="$seconds" \
    -max_len=1024 -timeout=60 -print_funcs=0 -entropic=0 -artifact_prefix="$work/" "${@:3}" \
    "$work/corpus" ${findings:+"$findings"} >"$work/log" 2>&1 || status=$?

case $status in
0) echo "fuzz $name: $(grep -o '#[0-9]*.DONE.*ft: [0-9]*' "$work/log")" ;;
77) echo "fuzz $name: skipped, $(cat "$work/log")" ;;
*)
    grep -v '^#[0-9]' "$work/log" | tail -n 100 >&2
    echo "fuzz $name failed. With the fix, commit the input under tests/fuzz/findings/$name" >&2
    exit 1
    ;;
esac
