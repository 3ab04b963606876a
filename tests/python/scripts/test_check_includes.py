"""The include check accepts what the architecture allows and names what it does not."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts" / "check_includes.py"
HEADERS = [
    "cli/fail.h",
    "include/kvferry/backend.h",
    "include/kvferry/kvferry.h",
    "src/backends/builtin.h",
    "src/backends/tcp/stream.h",
    "src/base/error.h",
    "src/core/agent.h",
    "src/device/host/copy.h",
    "src/metadata/blob.h",
    "src/proto/frames/wire.h",
    "src/proto/rma.h",
    "src/sys/poller.h",
]


def run_check(root):
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


def check_one_include(root, source, include):
    for name in [*HEADERS, source]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / source).write_text(f"#include <stdio.h>\n#include {include}\n")
    return run_check(root)


@pytest.mark.parametrize(
    ("source", "include"),
    [
        ("src/base/log.c", "<kvferry/kvferry.h>"),
        ("src/sys/socket.c", '"base/error.h"'),
        ("src/sys/socket.c", "<sys/socket.h>"),
        ("src/conn/conn.c", '"device/host/copy.h"'),
        ("src/core/peer.c", '"backends/builtin.h"'),
        ("src/backends/tcp/tcp.c", '"backends/tcp/stream.h"'),
        ("src/proto/rma.c", '"proto/rma.h"'),
        ("src/proto/frames/target.c", '"proto/frames/wire.h"'),
        ("cli/bench/flags.c", '"fail.h"'),
    ],
)
def test_an_allowed_include_passes(tmp_path, source, include):
    result = check_one_include(tmp_path, source, include)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "include", "header"),
    [
        ("src/base/log.c", '"sys/poller.h"', "src/sys/poller.h"),
        ("src/sys/socket.h", '"device/host/copy.h"', "src/device/host/copy.h"),
        ("src/conn/conn.c", '"metadata/blob.h"', "src/metadata/blob.h"),
        ("src/core/peer.c", '"backends/tcp/stream.h"', "src/backends/tcp/stream.h"),
        ("src/backends/ucx/ucx.c", "<core/agent.h>", "src/core/agent.h"),
        ("src/backends/ucx/ucx.c", '"../tcp/stream.h"', "src/backends/tcp/stream.h"),
        ("src/backends/ucx/ucx.c", '"device/host/copy.h"', "src/device/host/copy.h"),
        ("src/proto/rma.c", '"proto/frames/wire.h"', "src/proto/frames/wire.h"),
        ("src/proto/rma_packed.c", '"proto/rma.h"', "src/proto/rma.h"),
        ("cli/main.c", '"base/error.h"', "src/base/error.h"),
        ("python/extension/module.c", "<kvferry/backend.h>", "include/kvferry/backend.h"),
        ("include/kvferry/extra.h", '"base/error.h"', "src/base/error.h"),
    ],
)
def test_a_forbidden_include_is_named(tmp_path, source, include, header):
    result = check_one_include(tmp_path, source, include)
    assert (result.returncode, result.stderr) == (1, f"{source}:2: may not include {header}\n")


def test_a_new_folder_needs_a_rule(tmp_path):
    result = check_one_include(tmp_path, "src/new/thing.c", "<stdint.h>")
    assert result.returncode == 1
    assert "src/new/thing.c: no rule covers" in result.stderr


def test_a_tree_without_sources_is_an_error(tmp_path):
    result = run_check(tmp_path)
    assert result.returncode == 1
    assert "no C files" in result.stderr
