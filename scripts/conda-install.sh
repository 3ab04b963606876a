#!/usr/bin/env bash
# Installs packages from conda-forge into a new prefix. It needs no conda tool, since PyPI has
# conda's own solver and installer as a library.
# Usage: conda-install.sh DIRECTORY PACKAGE...
source "$(dirname "$0")/common.sh"

(($# > 1)) || die "usage: conda-install.sh DIRECTORY PACKAGE..."
tools=$root/build/conda
rattler=py-rattler==0.30.0

mkdir -p "$tools"
exec 6>"$tools/lock"
flock 6
if [[ ! -e $tools/venv/.$rattler ]]; then
    "$root/scripts/venv.sh" "$tools/venv"
    "$tools/venv/bin/python" -m pip install --quiet --disable-pip-version-check "$rattler"
    touch "$tools/venv/.$rattler"
fi
rm -rf "$1"
RATTLER_CACHE_DIR=$tools/cache exec "$tools/venv/bin/python" "$root/scripts/conda_install.py" "$@"
