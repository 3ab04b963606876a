"""A user's fresh virtual environment, and what the tests do in one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[2]
TIMEOUT_S = 1200
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
DEVELOPER_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
OVER_THE_NETWORK = {
    "KVFERRY_SAME_HOST": "0",
    "KVFERRY_TCP_INTERFACES": "lo",
    "UCX_NET_DEVICES": "lo",
    "KVFERRY_UCX_OWN_TCP": "0",  # So that the installed UCX carries the bytes.
}
SHORT_BENCH = [
    *("bench", "--backend=UCX", "--check_consistency", "--num_iter=16", "--warmup_iter=0"),
    *("--start_block_size=65536", "--max_block_size=65536"),
]


def run(*command, cwd="/", check=True, **variables):
    """Runs a program without the developer's settings, but with those that pip needs."""
    private = ("KVFERRY_", "LD_", "NIXL_", "PKG_CONFIG_", "PYTHON", "UCX_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**inherited, **OVER_THE_NETWORK, **variables},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def only(paths):
    (path,) = paths
    return path


def ucx_in(info):
    """The version and the library that `kvferry info` reports."""
    section = info.partition("\nUCX: ")[2].partition("\n\n")[0]
    match = re.search(r"^  Version: (\S+) \((.+)\)$", section, re.MULTILINE)
    assert match, info
    return match[1], Path(match[2])


def route_in(bench):
    block_size, *_, route = bench.splitlines()[-1].split()
    assert block_size == "65536"
    return route


def folders_of(libraries):
    """UCX's modules lie in a folder below its libraries, and count as theirs."""
    return {Path(library.replace("/lib/ucx/", "/lib/")).parent for library in libraries}


class Installation:
    def __init__(self, folder, *requirements):
        self.root = folder.resolve()
        self.bin = self.root / "bin"
        run(sys.executable, "-m", "venv", self.root)
        self.site = only(self.root.glob("lib/python*/site-packages"))
        self.install(*requirements)
        self.package = self.site / "kvferry"

    def run(self, program, *arguments, **options):
        return run(self.bin / program, *arguments, PATH=f"{self.bin}:{SYSTEM_PATH}", **options)

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", *requirements)

    def distributions(self):
        return {
            entry["name"] for entry in json.loads(self.run("pip", "list", "--format=json").stdout)
        }

    def transfer(self, prelude="", **variables):
        return json.loads(
            self.run("python", HERE / "report_transfer.py", prelude, **variables).stdout
        )

    def assert_transfers_through(self, ucx_folder, **variables):
        info = self.run("kvferry", "info", **variables).stdout
        version, library = ucx_in(info)
        assert version.startswith("1.22.")
        assert library.parent == ucx_folder
        assert route_in(self.run("kvferry", *SHORT_BENCH, **variables).stdout) == "relay"
        report = self.transfer(**variables)
        assert (report["backend"], report["route"]) == ("UCX", "relay")
        assert folders_of(report["libraries"]) == {ucx_folder}

    def assert_answers_to_nixl(self):
        program = "import nixl._api as api; print(api.nixl_agent('a').__class__.__module__)"
        assert self.run("python", "-c", program).stdout.startswith("kvferry.nixl")
