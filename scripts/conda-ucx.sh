#!/usr/bin/env bash
# Installs conda-forge's UCX, which unlike PyPI's has the verbs transports.
# Usage: conda-ucx.sh DIRECTORY [OTHER_PACKAGE...]
source "$(dirname "$0")/common.sh"

target=$(realpath -m "${1:?usage: conda-ucx.sh DIRECTORY [OTHER_PACKAGE...]}")

for installer in micromamba mamba conda; do
    if have "$installer"; then
        rm -rf "$target"
        exec "$installer" create --yes --quiet --prefix "$target" \
            --override-channels --channel conda-forge ucx=1.22 "${@:2}"
    fi
done
die "UCX with verbs comes from conda-forge: install micromamba, mamba or conda, and put it on PATH"
