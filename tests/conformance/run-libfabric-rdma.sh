#!/usr/bin/env bash
# In the Soft-RoCE guest: conformance, revoking and chaos on libfabric's verbs provider.
set -euo pipefail

build=${1:?usage: run-libfabric-rdma.sh BUILD_DIRECTORY}
status=0
"$build/tests/conformance/test_conformance" libfabric_verbs || status=1
"$build/tests/system/fleet/test_fleet" libfabric_verbs 'a_revoked*' || status=1
"$build/tests/system/chaos/test_chaos" libfabric_verbs --stall-ms 5000 --pause-ms 100 \
    --timeout-ms 60000 || status=1
exit "$status"
