#!/usr/bin/env bash
# Runs the GPU tests and benchmarks from a bundle that gpu-bundle.sh made. It builds nothing and
# needs no network. Usage: test-gpu.sh BUNDLE. make/gpu.mk describes the GPU_ variables.
source "$(dirname "$0")/common.sh"

# With time to stop a step that overruns, this is under eight minutes.
deadline_s=460

(($# == 1)) || die "usage: test-gpu.sh BUNDLE"
[[ -f $1/sources.sha256 ]] || die "$1 is not a bundle; make gpu-bundle makes one"
bundle=$(realpath "$1")
python=${GPU_PYTHON:-python3}
cd "$root"

export UCX_NET_DEVICES=lo KVFERRY_TCP_INTERFACES=lo KVFERRY_LISTEN_ADDRESS=127.0.0.1,::1
export PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
is_rehearsal=0
if [[ ${GPU_REHEARSAL:-0} == 1 ]]; then
    is_rehearsal=1
    deadline_s=1800
    export LD_LIBRARY_PATH=$bundle/tests/support/fake_cuda${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    subject="the fake driver. This rehearsal shows nothing about a GPU"
else
    subject=$("$python" -m benchmarks.gpu.driver)
fi
echo "Running on $subject."

libraries=$bundle/src:$bundle/python/libucx/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
in_c=(env "PATH=$bundle/cli:$bundle/tests/system/gpu:$PATH" "LD_LIBRARY_PATH=$libraries")
in_python=(env "PYTHONPATH=$bundle/python${PYTHONPATH:+:$PYTHONPATH}")

log=$(mktemp)
trap 'rm -f "$log"' EXIT
summary=()
failed=0

# timeout makes a process group of its own, which an interrupt would not reach.
running=
trap '[[ -z $running ]] || kill "$running"; exit 130' INT TERM HUP

run_logged() {
    local output copier status=0
    exec {output}> >(tee "$log")
    copier=$!
    timeout --kill-after=5 "$@" >&"$output" 2>&1 {output}>&- &
    running=$!
    exec {output}>&-
    wait "$running" || status=$?
    running=
    wait "$copier"
    return "$status"
}

# Usage: step TITLE MAX_SECONDS COMMAND... The later steps run even if it fails.
step() {
    local title=$1 limit=$2 start=$SECONDS status=0 verdict
    shift 2
    # The fake driver is slow, and the steps' limits are a GPU's.
    ((!is_rehearsal)) || limit=$deadline_s
    ((limit <= deadline_s - start)) || limit=$((deadline_s - start))
    printf '\n==== %s\n' "$title"
    : >"$log"
    if ((limit > 0)); then
        run_logged "$limit" "$@" || status=$?
    else
        status=124
    fi
    case $status in
    0) verdict=passed ;;
    124) verdict="FAILED: out of time" ;;
    *) verdict="FAILED with status $status" ;;
    esac
    ((status == 0)) || failed=1
    if ((status == 0)) && grep -q 'SKIPPED' "$log"; then
        verdict="passed, but for what it lists as SKIPPED"
    fi
    summary+=("$(printf '%-28s %4d s  %s' "$title" $((SECONDS - start)) "$verdict")")
}

step "kvferry info" 20 "${in_c[@]}" kvferry info
step "kvferry bench" 40 "${in_c[@]}" UCX_TLS=^cuda_ipc kvferry bench \
    --initiator_seg_type=VRAM --target_seg_type=VRAM --start_block_size=4096 \
    --max_block_size=4096 --num_iter=100000
step "Python package" 20 "${in_python[@]}" "$python" -m kvferry info
if ((is_rehearsal)); then
    summary+=("torch KV cache: SKIPPED, since torch cannot use the fake driver")
else
    step "torch KV cache" 90 "${in_python[@]}" "$python" tests/python/gpu/torch_kv_cache.py
fi
# Side by side, because each test starts CUDA anew.
step "GPU tests" 150 "${in_c[@]}" bash -c 'printf "%s\n" "$@" | xargs -P 0 -n 1 test_gpu' groups \
    $(sed -n "/^gpu_groups = /,/]/p" tests/system/gpu/meson.build | grep -o "'[a-z_]*'" | tr -d "'")
step "Conformance" 200 "${in_c[@]}" tests/conformance/run-gpu.sh \
    "$bundle/tests/conformance/test_conformance"
# The runs above stage where there is no GPUDirect Storage. This one takes cuFile regardless.
if "${in_c[@]}" kvferry info 2>&1 | grep 'libcufile.*cannot be loaded' >/dev/null; then
    summary+=("GDS through cuFile: SKIPPED, since libcufile.so.0 is not on the loader's path")
else
    step "GDS through cuFile" 40 "${in_c[@]}" KVFERRY_GDS_CUFILE=always KVFERRY_GDS_MT_CUFILE=always \
        bash -c '"$0" gds --memory vram-file && "$0" gds_mt --memory vram-file' \
        "$bundle/tests/conformance/test_conformance"
fi
step "Benchmarks" "$deadline_s" "$python" -m benchmarks gpu \
    --programs "$bundle/benchmarks" --library-path "$libraries" ${GPU_PEER:+--nixl "$GPU_PEER"}

printf '\n==== Summary, on %s\n' "$subject"
printf '%s\n' "${summary[@]}"
if [[ $(scripts/gpu-sources.sh) != "$(<"$bundle/sources.sha256")" ]]; then
    echo "WARNING: the bundle was built from other sources than these; make gpu-bundle renews it."
fi
exit "$failed"
