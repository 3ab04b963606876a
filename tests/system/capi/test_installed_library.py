"""libnixl_capi.so as pip installs it, beside the one in NIXL's wheel."""

import os
import subprocess
import sys
from pathlib import Path

import kvferry

FOLDER = Path(kvferry.__path__[0], "capi")
NIXL = Path(__file__).parents[3] / "build" / "nixl"

LOAD = "import ctypes as c, sys; library = c.CDLL('libnixl_capi.so')\n"

CREATE_UCX = """
agent, types, params, backend = (c.c_void_p() for _ in range(4))
assert library.nixl_capi_create_agent(b"agent", c.byref(agent)) == 0
assert library.nixl_capi_get_plugin_params(agent, b"UCX", c.byref(types), c.byref(params)) == 0
assert library.nixl_capi_create_backend(agent, b"UCX", params, c.byref(backend)) == 0
assert library.nixl_capi_destroy_agent(agent) == 0
"""

CALL_WITH_NULLS = """
for name in sys.argv[1:]:
    print(name, library[name](*[None] * 10))
"""


def exports(library):
    command = ["nm", "--dynamic", "--defined-only", "--format=posix", library]
    return {line.split()[0] for line in subprocess.check_output(command, text=True).splitlines()}


def run(program, *arguments, library_path=FOLDER):
    return subprocess.run(
        [sys.executable, "-c", program, *arguments],
        env={**os.environ, "LD_LIBRARY_PATH": str(library_path), "KVFERRY_LOG_LEVEL": "ERROR"},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_it_exports_the_functions_of_nixl_and_no_others():
    theirs = next(NIXL.rglob("libnixl_capi.so"), None)
    assert theirs, f"NIXL is not in {NIXL}; make test-python installs it"
    wanted = {name for name in exports(theirs) if name.startswith("nixl_capi_")}
    assert exports(FOLDER / "libnixl_capi.so") == wanted


def test_it_finds_kvferry_and_ucx_by_itself():
    result = run(LOAD + CREATE_UCX)
    assert (result.returncode, result.stderr) == (0, "")


def test_it_is_not_found_beside_libkvferry():
    print_maps = "print(open('/proc/self/maps').read())"
    assert str(FOLDER.resolve()) in run(LOAD + print_maps).stdout
    unasked = run("import kvferry\n" + LOAD + print_maps, library_path=FOLDER.parent)
    assert "cannot open shared object" in unasked.stderr or unasked.returncode == 0
    assert str(FOLDER.resolve()) not in unasked.stdout


def test_every_function_refuses_null_and_says_so():
    names = sorted(exports(FOLDER / "libnixl_capi.so") - {"nixl_capi_is_stub"})
    result = run(LOAD + CALL_WITH_NULLS, *names)
    assert result.stdout.splitlines() == [f"{name} -1" for name in names]
    for name, line in zip(names, result.stderr.splitlines(), strict=True):
        assert line.startswith(f"kvferry ERROR: {name}: ")
        assert line.endswith(" is NULL")
