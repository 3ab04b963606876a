#!/usr/bin/env bash
# Installs conda-forge's UCX, which unlike PyPI's has the verbs transports.
# Usage: conda-ucx.sh DIRECTORY [OTHER_PACKAGE...]
source "$(dirname "$0")/common.sh"

exec "$root/scripts/conda-install.sh" "${1:?usage: conda-ucx.sh DIRECTORY [OTHER_PACKAGE...]}" \
    ucx=1.22 "${@:2}"
