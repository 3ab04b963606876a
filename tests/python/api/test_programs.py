"""The examples and the command, run as a user would."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

import kvferry
from probes import run, run_script

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_quickstart():
    result = run(sys.executable, EXAMPLES / "quickstart.py")
    assert result.returncode == 0, result.stderr
    assert "read 4000000 bytes by shared_memory; last: 999999.0" in result.stdout
    assert "got it" in result.stdout


@pytest.mark.parametrize(
    ("same_host", "routes"), [("1", ["shared_memory", "mapped"]), ("0", ["relay", "relay"])]
)
def test_paged_kv_cache(same_host, routes):
    script = EXAMPLES / "paged_kv_cache.py"
    result = run(sys.executable, script, "--tokens=100", KVFERRY_SAME_HOST=same_host)
    assert result.returncode == 0, result.stderr
    assert [line.split()[1] for line in result.stdout.splitlines() if "route:" in line] == routes
    assert result.stdout.count("every byte is right") == 2


@pytest.mark.parametrize(
    "command", [[sys.executable, "-m", "kvferry"], [Path(sysconfig.get_path("scripts"), "kvferry")]]
)
def test_command_is_the_bundled_program(command):
    result = run(*command, "info")
    assert result.returncode == 0, result.stderr
    assert "TCP" in result.stdout
    assert run(*command, "no-such-command").returncode != 0


def test_library_and_package_agree_on_the_version():
    assert kvferry.__version__ == metadata.version("kvferry")


def test_torch_is_never_imported():
    result = run_script("""
        import sys
        class Watch:
            def find_spec(self, name, *rest):
                assert name != "torch"
        sys.meta_path.insert(0, Watch())
        import kvferry.nixl
        kvferry.Agent("a", backends=["TCP"]).register(bytearray(8))
    """)
    assert result.returncode == 0, result.stderr
