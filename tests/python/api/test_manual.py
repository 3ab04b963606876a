"""The manual's links lead somewhere, and its C program and its backend work."""

import re
import sys
from pathlib import Path

import pytest

import kvferry
from probes import run, run_script

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LIBRARY = Path(kvferry._core.__file__).with_name("libkvferry.so.0")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def compile_c(source, output, *flags):
    common = ["-Wall", "-Werror", f"-I{ROOT / 'include'}", f"-Wl,-rpath,{LIBRARY.parent}"]
    result = run("cc", *common, *flags, source, LIBRARY, "-o", output)
    assert result.returncode == 0, result.stderr


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}


@pytest.mark.parametrize("event_loop", [None, 0, 1])
def test_the_c_program(tmp_path, event_loop):
    page = (ROOT / "docs/c.md").read_text()
    program, choose_backend, urgent, *loops = re.findall(r"```c\n(.*?)```", page, re.DOTALL)
    if event_loop is not None:
        for old, new in {
            'check(kvf_agent_create("decode", NULL, &decode));': choose_backend,
            "check(kvf_xfer_pick(KVF_READ, local, into, remote, from, 3, NULL, &xfer));": urgent,
            "check(kvf_xfer_post(xfer));": loops[event_loop],
            "#include <stdio.h>": "#include <poll.h>\n#include <stdio.h>",
        }.items():
            assert old in program
            program = program.replace(old, new)
    (tmp_path / "program.c").write_text(program)
    compile_c(tmp_path / "program.c", tmp_path / "program")
    result = run(tmp_path / "program")
    assert (result.returncode, result.stdout) == (0, "page 41\n"), result.stderr


@pytest.fixture
def example_backend(tmp_path, monkeypatch):
    plugin = tmp_path / "libkvferry_plugin_unix.so"
    compile_c(ROOT / "examples/backend/unix.c", plugin, "-shared", "-fPIC", "-D_GNU_SOURCE")
    monkeypatch.setenv("KVFERRY_PLUGIN_DIR", str(tmp_path))


def test_the_doctor_tries_the_example_backend(example_backend):
    result = run(sys.executable, "-m", "kvferry", "doctor", "--only=routes", "--backend=UNIX")
    assert result.returncode == 0, result.stdout
    assert re.search(r"ok +UNIX to this host.*a Unix socket", result.stdout), result.stdout


def test_the_example_backend_fills_its_socket_and_notices_a_lost_peer(example_backend, monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")
    result = run_script("""
        import numpy as np
        import pytest
        import kvferry

        sent = np.random.default_rng(1).integers(0, 256, 8 << 20, np.uint8)
        theirs, back = np.zeros_like(sent), np.zeros_like(sent)
        ours, other = (kvferry.Agent(name, backends={"UNIX": {"window": 64}}) for name in "ab")
        kept = [ours.register(sent), ours.register(back), other.register(theirs)]
        peer, blocks = ours.add_peer(other.metadata()), kvferry.Blocks.of(theirs)
        ours.write(sent, peer, blocks, notify=b"written").wait(30)
        assert other.receive(30).message == b"written"
        request = ours.read(back, peer, blocks)
        request.wait(30)
        assert (back == sent).all()
        print(request.report().route_reason)
        other.close()
        with pytest.raises(kvferry.DisconnectedError):
            ours.read(back, peer, blocks).wait(30)
    """)
    assert result.returncode == 0, result.stderr
    assert "a Unix socket" in result.stdout
