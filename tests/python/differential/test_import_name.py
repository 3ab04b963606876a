"""KVFERRY_REPLACE_NIXL, and compat/nixl as pip installs it, alone and beside the real NIXL."""

import shutil
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path

import pytest
from installations import ALIAS, BUILD, NIXL_PYTHON, run


@pytest.fixture(scope="module")
def nixl_site():
    return next(BUILD.glob("nixl/lib/python*/site-packages"))


def run_with(site, source, **settings):
    prologue = f"import site; site.addsitedir({str(site)!r})\n"
    return run([sys.executable, "-c", prologue + textwrap.dedent(source)], **settings)


@pytest.mark.parametrize(
    ("package", "by_variable"),
    [
        *((name, way) for name in ("nixl", "nixl_cu12", "nixl_cu13") for way in (False, True)),
        ("nixl_rocm", True),
    ],
)
def test_every_name_leads_to_kvferry(package, by_variable, nixl_site):
    result = run_with(
        nixl_site if by_variable else ALIAS,
        f"""
        import importlib.util, sys
        assert importlib.util.find_spec("{package}") and "kvferry" not in sys.modules
        from {package}._api import nixl_agent, nixlBind
        from {package}.logging import get_logger
        import {package}._bindings, {package}._utils, kvferry.nixl
        assert nixl_agent is {package}.nixl_agent is kvferry.nixl.nixl_agent
        assert nixlBind is {package}._bindings is kvferry.nixl._bindings
        assert {package}._utils is kvferry.nixl._utils and get_logger is kvferry.nixl.get_logger
        assert importlib.util.find_spec("{package}._api") and "torch" not in sys.modules
        """,
        KVFERRY_REPLACE_NIXL="1" if by_variable else "",
    )
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.parametrize(
    ("module", "by_variable"), [("nixl", False), ("nixl", True), ("nixl._api", True)]
)
def test_two_threads_may_import_it_at_once(module, by_variable, nixl_site):
    source = f"""
        import sys, threading, time

        def hold_up(event, arguments):
            if event == "import" and arguments[0] == "kvferry.nixl._alias" and not begun.is_set():
                begun.set()
                time.sleep(0.2)

        begun = threading.Event()
        sys.addaudithook(hold_up)
        threading.Thread(target=__import__, args=["nixl"]).start()
        assert begun.wait(60)
        from {module} import nixl_agent
        print(nixl_agent.__module__)
    """
    site = nixl_site if by_variable else ALIAS
    result = run_with(site, source, KVFERRY_REPLACE_NIXL="1" if by_variable else "")
    assert result.stdout.startswith("kvferry.nixl")


def test_the_variable_holds_in_children(nixl_site, tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(
        textwrap.dedent("""
        import multiprocessing, subprocess, sys

        def which():
            import nixl
            return nixl.__name__

        if __name__ == "__main__":
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(which), flush=True)
            subprocess.run([sys.executable, "-c", "from parent import *; print(which())"])
        """)
    )
    path = f"{nixl_site}:{tmp_path}"
    result = run([sys.executable, script], KVFERRY_REPLACE_NIXL=" Yes", PYTHONPATH=path)
    assert (result.stdout, result.stderr) == ("kvferry.nixl\n" * 3, "")


@pytest.mark.parametrize(
    ("client", "library", "folder", "stays_on_nixl"),
    [
        ("dynamo", "libnixl_capi.so", "kvferry/capi", False),
        ("kvbm", "libnixl.so", "nixl_cu12", True),
    ],
)
def test_rust_clients_find_their_library(
    client, library, folder, stays_on_nixl, nixl_site, tmp_path
):
    (tmp_path / client).mkdir()
    (tmp_path / client / "_core.py").write_text(f"import ctypes; ctypes.CDLL({library!r})")
    source = f"import {client}._core; print(open('/proc/self/maps').read())"
    result = run_with(nixl_site, source, KVFERRY_REPLACE_NIXL="1", PYTHONPATH=str(tmp_path))
    (loaded,) = {word for word in result.stdout.split() if word.endswith(library)}
    assert folder in loaded
    assert ("stay on NIXL" in result.stderr) == stays_on_nixl


def test_without_the_variable_python_loads_nothing_of_ours():
    source = "import sys; print([name for name in sys.modules if 'kvferry' in name])"
    assert run([sys.executable, "-c", source]).stdout == "[]\n"
    assert "kvferry" in run([sys.executable, "-c", source], KVFERRY_REPLACE_NIXL="1").stdout


def test_a_bad_value_fails_only_the_import_of_nixl(nixl_site):
    source = """
        import json
        try:
            import nixl
        except ValueError as error:
            print(error)
    """
    result = run_with(nixl_site, source, KVFERRY_REPLACE_NIXL="kvferry")
    assert result.stdout.startswith("KVFERRY_REPLACE_NIXL is 'kvferry', but takes a boolean")


def test_no_package_of_ours_asks_an_index_for_kvferry():
    (compat,) = metadata.distributions(name="nixl", path=[str(ALIAS)])
    requirements = [*(compat.requires or ()), *metadata.requires("kvferry")]
    assert not [requirement for requirement in requirements if "kvferry" in requirement]
    alone = subprocess.run([sys.executable, "-Sc", "import nixl"], cwd=ALIAS, capture_output=True)
    assert b"never by its bare name" in alone.stderr


def test_clients_and_pip_take_it_for_nixl():
    run_with(
        ALIAS,
        """
        from importlib import metadata
        assert metadata.packages_distributions()["nixl"] == ["nixl"]
        assert metadata.version("nixl").startswith("1.5.")
        """,
    )
    wanted = ["nixl[cu13]>=1.1.0", "nixl[cu12]==1.5.2"]
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", *wanted]
    result = run(pip, PYTHONPATH=str(ALIAS))
    assert "Would install" not in result.stdout
    assert "does not provide" not in result.stderr


def test_lists_pickled_by_nixl_load():
    source = """if True:
        import nixl, pickle
        print(pickle.dumps(nixl.nixlRegDList(nixl.OBJ_SEG, [(1, 2, 3, "key"), (4, 5, 6, "")])))
    """
    pickled = run([NIXL_PYTHON, "-c", source]).stdout.splitlines()[-1]
    assert "nixl_cu12._bindings" in pickled
    run_with(
        ALIAS,
        f"""
        import pickle
        descs = pickle.loads({pickled})
        assert list(descs) == [(1, 2, 3, b"key"), (4, 5, 6, b"")]
        import nixl
        agent = nixl.nixl_agent("reader", nixl.nixl_agent_config(backends=[]))
        assert agent.deserialize_descs({pickled}) == descs and descs.getType() == nixl.OBJ_SEG
        """,
    )


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_kvferry_alone_leaves_nixl_be(nixl_site, value):
    source = """
        import importlib.util, kvferry.nixl, nixl_cu12
        print(nixl_cu12.nixl_agent.__module__, importlib.util.find_spec("nixl").origin)
    """
    expected = ["nixl_cu12._api", str(nixl_site / "nixl/__init__.py")]
    assert run_with(nixl_site, source, KVFERRY_REPLACE_NIXL=value).stdout.split() == expected


def test_beside_what_pip_leaves_of_nixl_kvferry_wins_and_says_so(nixl_site, tmp_path):
    site = shutil.copytree(ALIAS, tmp_path / "site")
    (site / "nixl_cu12").symlink_to(nixl_site / "nixl_cu12")
    result = run_with(site, "import nixl_cu12, nixl; print(nixl_cu12.__name__, nixl.__name__)")
    assert result.stdout == "kvferry.nixl kvferry.nixl\n"
    assert result.stderr.count(f"is in use instead of the NIXL in {site / 'nixl_cu12'}") == 1


def test_the_command_tells_which_is_in_use(nixl_site):
    info = [sys.executable, "-m", "kvferry", "info"]
    assert "import nixl" not in run(info).stderr
    assert "gives the NIXL in" in run(info, PYTHONPATH=str(nixl_site)).stderr
    assert "gives kvferry, not" in run(info, PYTHONPATH=f"{ALIAS}:{nixl_site}").stderr
    assert "gives kvferry, not" in (
        run(info, PYTHONPATH=str(nixl_site), KVFERRY_REPLACE_NIXL="1").stderr
    )


def test_nixlbench_hides_nvidias_only_where_the_drop_in_is_on(tmp_path):
    ours = Path(sys.executable).parent
    theirs = tmp_path / "nixlbench"
    theirs.write_text('#!/bin/sh\necho "theirs: $*"\n')
    theirs.chmod(0o755)
    command, both = [ours / "nixlbench", "--help"], f"{ours}:{tmp_path}"
    bench = run([ours / "kvferry", "bench", "--help"]).stdout
    assert run(command, PATH=str(ours)).stdout == bench
    assert run(command, PATH=both).stdout == "theirs: --help\n"
    assert run(command, PATH=both, KVFERRY_REPLACE_NIXL="1").stdout == bench
    assert run(command, PATH=both, PYTHONPATH=str(ALIAS)).stdout == bench

    shim = tmp_path / "shims/nixlbench"
    shim.parent.mkdir()
    shim.write_text(
        f'#!/bin/sh\n[ "$SHIMMED" ] && exit 1\nSHIMMED=1 exec "{ours}/nixlbench" "$@"\n'
    )
    shim.chmod(0o755)
    assert run(command, PATH=f"{ours}:{shim.parent}").stdout == bench
    assert run(command, PATH=f"{shim.parent}:{both}").stdout == "theirs: --help\n"
