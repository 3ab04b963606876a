"""Every call that creates a request takes a priority, and refuses an unknown one."""

import re
from pathlib import Path

import numpy as np
import pytest

import kvferry
from kvferry import Blocks, InvalidError
from probes import run, run_script


@pytest.fixture(params=["agent", "prepared list", "file"])
def copy(request, tmp_path):
    """Copies 16 bytes out with a WRITE and back with a READ, each with its own priority."""
    source, middle, result = np.arange(16, dtype=np.uint8), *np.zeros((2, 16), np.uint8)
    with kvferry.Agent("local", backends=["TCP", "POSIX"]) as agent:
        agent.register(source, middle, result)
        remote = Blocks.of(middle)
        if request.param == "file":
            remote = agent.register_file(tmp_path / "blocks", "create").blocks(16)

        def run(operation, buffer, priority):
            if request.param != "prepared list":
                return getattr(agent, operation)(buffer, agent.name, remote, priority=priority)
            ours, theirs = agent.prepare(Blocks.of(buffer)), agent.prepare(remote, peer=agent.name)
            return getattr(ours, operation)([0], theirs, [0], priority=priority)

        def copy(write_priority, read_priority):
            run("write", source, write_priority).wait(30)
            run("read", result, read_priority).wait(30)
            return result.tolist()

        yield copy


@pytest.mark.parametrize("priority", ["high", "normal", "low"])
def test_each_priority_moves_the_bytes(copy, priority):
    assert copy(priority, priority) == list(range(16))


@pytest.mark.parametrize("wrong", ["urgent", "HIGH", "high\0", "\udc80", b"high", 1, None])
def test_any_other_priority_is_refused(copy, wrong):
    message = re.escape(f"priority must be 'high', 'normal' or 'low', not {wrong!r}")
    for priorities in (wrong, "normal"), ("normal", wrong):
        with pytest.raises(InvalidError, match=message):
            copy(*priorities)


def test_the_library_gets_the_priority(tmp_path, monkeypatch):
    source, spy = Path(__file__).with_name("print_priority.c"), tmp_path / "spy.so"
    built = run("cc", "-shared", "-fPIC", f"-I{source.parents[3] / 'include'}", source, "-o", spy)
    assert built.returncode == 0, built.stderr
    monkeypatch.setenv("LD_PRELOAD", str(spy))
    result = run_script("""
        from contextlib import suppress
        import kvferry

        agent, memory = kvferry.Agent("a", backends=["TCP"]), bytearray(8)
        agent.register(memory)
        blocks = kvferry.Blocks.of(memory)
        ours, theirs = agent.prepare(blocks), agent.prepare(blocks, peer="a")
        choices = {"priority": "high"}, {"priority": "normal"}, {"priority": "low"}, {}
        for owner, arguments in (agent, (memory, "a", blocks)), (ours, ([0], theirs, [0])):
            for start in owner.read, owner.write:
                for options in choices:
                    with suppress(kvferry.UnsupportedError):
                        start(*arguments, **options)
    """)
    assert result.stdout.split() == ["1", "0", "-1", "0"] * 4, result.stderr
