#!/usr/bin/env bash
# Plants each kind of fault, and expects the chaos test to name it. Usage: notices-faults.sh PROGRAM
set -u
missed=0
for fault in 'wrong byte' 'late write' duplicate 'early notification' hang crash \
    'error on a healthy pair'; do
    options=()
    expected="FAULT.*: an\? $fault"
    [[ $fault == hang ]] && options=(--timeout-ms 500)
    # The notification's own check may be the first to see the byte.
    [[ $fault == 'wrong byte' ]] && expected+='\|lacks data'
    if output=$(CHAOS_FAULT=$fault "$1" tcp4 --seconds 59 "${options[@]}" 2>&1) ||
        ! grep -m 1 "$expected" <<<"$output"; then
        printf 'not noticed: %s\n%s\n' "$fault" "$output"
        missed=1
    fi
done
exit $missed
