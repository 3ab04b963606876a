#!/usr/bin/env bash
# Under rails.sh: SPRAY's own tests, and then the conformance suite with loss, on UC and on RC.
set -euo pipefail

build=${1:?usage: run-rdma.sh BUILD_DIRECTORY}
status=0
"$build/tests/system/test_spray_verbs" || status=1

for n in 1 2 3 4; do
    tc -netns router qdisc replace dev "r$n" root netem loss 0.2% limit 100000
done
dropped() {
    tc -netns router -s qdisc show | awk '/dropped/ { sum += $7 } END { print sum }'
}
for wire in uc rc; do
    before=$(dropped)
    "$build/tests/conformance/test_conformance" "spray_$wire" || status=1
    lost=$(($(dropped) - before))
    echo "$wire: the router lost $lost packets"
    ((lost > 0)) || status=1
done
exit "$status"
