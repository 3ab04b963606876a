#!/usr/bin/env bash
# Creates an empty virtual environment that can build C extensions.
# Usage: venv.sh DIRECTORY. PYTHON chooses the interpreter.
source "$(dirname "$0")/common.sh"

target=${1:?usage: venv.sh DIRECTORY}

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    die "${PYTHON:-python3} is not Python 3.11 or newer; install one, or name it: make PYTHON=..."
}

rm -rf "$target"
[[ ${PYTHON:-} ]] || have python3 || apt_install python3
python=$(find_python)

name=python$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
missing=()
"$python" -c 'import ensurepip' 2>/dev/null || missing+=("$name-venv")
[[ -f $headers/Python.h ]] || missing+=("$name-dev")
((${#missing[@]} == 0)) || apt_install "${missing[@]}"

"$python" -m venv "$target"
