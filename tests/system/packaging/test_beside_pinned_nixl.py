"""Each way of installing, followed by a client's pin of NVIDIA's NIXL, in firewalled pods."""

import sys
from pathlib import Path

import pytest
from installation import Installation, run
from network_hosts import why_unavailable
from pods import Cluster

pytestmark = pytest.mark.slow

WHICH_NIXL = "from importlib.util import find_spec; print(find_spec('nixl').origin)"
# Host memory needs neither NIXL's gigabytes of torch, nor two builds of it.
UV_PROJECT = """
[project]
name = "server"
version = "1"
requires-python = "=={0.major}.{0.minor}.*"

[tool.uv]
exclude-dependencies = ["torch", "nixl-cu13"]
"""


def with_pip(folder, source, version):
    installed = Installation(folder, source)
    installed.install("--no-deps", f"nixl=={version}", f"nixl-cu12=={version}")
    return installed.bin / "python"


def with_uv(folder, source, version):
    (folder / "pyproject.toml").write_text(UV_PROJECT.format(sys.version_info))
    add = (Path(sys.executable).parent / "uv", "add", "--raw", f"--python={sys.executable}")
    run(*add, f"kvferry @ {source}", cwd=folder)
    run(*add, f"nixl[cu12]=={version}", cwd=folder)
    return folder / ".venv/bin/python"


@pytest.mark.parametrize(
    ("install", "origin", "version"),
    [
        (with_pip, "wheel", "1.4.1"),
        (with_uv, "wheel", "1.5.0"),
        (with_pip, "git", "1.3.2"),
        (with_uv, "git", "1.3.0"),
    ],
)
def test_the_drop_in_moves_a_cache(install, origin, version, release_wheel, repository, tmp_path):
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    source = release_wheel.as_uri() if origin == "wheel" else f"git+{repository.as_uri()}"
    python = install(tmp_path, source, version)
    theirs = Path(run(python, "-c", WHICH_NIXL).stdout.strip())
    assert "NVIDIA" in theirs.read_text()
    assert (theirs.parents[1] / f"nixl-{version}.dist-info").is_dir()

    # The manifests set KVFERRY_REPLACE_NIXL.
    with Cluster(python, module="nixl") as cluster:
        outcomes = cluster.move_cache()
    assert all(one["implementation"].startswith("kvferry.") for one in outcomes.values())
    assert outcomes["decode"]["route"] == "relay"
