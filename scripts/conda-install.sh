#!/usr/bin/env bash
# Installs packages from conda-forge into a new prefix.
# Usage: conda-install.sh DIRECTORY PACKAGE...
source "$(dirname "$0")/common.sh"

(($# > 1)) || die "usage: conda-install.sh DIRECTORY PACKAGE..."
target=$(realpath -m "$1")

for installer in micromamba mamba conda; do
    if have "$installer"; then
        take_turn_to_install
        rm -rf "$target"
        exec "$installer" create --yes --quiet --prefix "$target" \
            --override-channels --channel conda-forge "${@:2}"
    fi
done
die "$2 comes from conda-forge: install micromamba, mamba or conda, and put it on PATH"
