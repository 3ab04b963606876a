"""What was released keeps working. `make baselines` records what has been added since."""

import json
import shutil
import subprocess

import baselines
import c_interface
import numpy as np
import pytest
import python_interface

import kvferry

SAMPLES = sorted(baselines.FOLDER.glob("metadata-*.json"))


def c_breaks(headers=baselines.HEADERS):
    interface = c_interface.describe(headers, baselines.LIBRARY)
    return list(c_interface.breaks(baselines.load("c"), interface))


def python_breaks():
    return list(python_interface.breaks(baselines.load("python"), python_interface.describe()))


def test_the_c_interface_keeps_its_baseline():
    assert c_breaks() == []


def test_every_declared_function_is_exported():
    interface = c_interface.describe(baselines.HEADERS, baselines.LIBRARY)
    assert set(interface["functions"]) - set(interface["symbols"]) == {"kvf_plugin_v1"}


def test_the_python_interface_keeps_its_baseline():
    assert python_breaks() == []


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("KVF_ERR_BUSY = -11", "KVF_ERR_BUSY = -15", "KVF_ERR_BUSY was -11"),
        ("KVF_MAX_NAME_BYTES 255", "KVF_MAX_NAME_BYTES 127", "KVF_MAX_NAME_BYTES was 255"),
        ("wait(kvf_xfer *xfer, int64_t", "wait(kvf_xfer *xfer, int", "kvf_xfer_wait was"),
        ("kvf_peer_remove(", "kvf_peer_forget(", "kvf_peer_remove was"),
        ("uint32_t worker;", "uint64_t worker;", "kvf_xfer_info.backend was"),
        ("uint64_t count;", "uint64_t count, more;", "struct kvf_strided_desc had 40"),
        ("kvf_mem_type type;\n}", "kvf_mem_type type; int more;}", "more lies within"),
        ("kvf_mem_type type;\n}", "kvf_mem_type type; uint64_t more;}", None),
        ("KVF_WRITE = 1,", "KVF_WRITE = 1, KVF_MORE = 2,", None),
        ("KVF_API void kvf_free(", "KVF_API void kvf_more(void);\nKVF_API void kvf_free(", None),
    ],
)
def test_a_changed_header_fails_unless_it_only_adds(tmp_path, before, after, complaint):
    headers = shutil.copytree(baselines.HEADERS, tmp_path / "kvferry")
    text = (headers / "kvferry.h").read_text()
    assert before in text
    (headers / "kvferry.h").write_text(text.replace(before, after))
    found = c_breaks(headers)
    assert complaint in "\n".join(found) if complaint else found == []


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ("kvf_a;", "kvf_b; kvf_c;", None),
        ("kvf_a; kvf_c;", "kvf_b;", "kvf_c was added to V_1"),
        ("kvf_c;", "kvf_a; kvf_b;", "kvf_a was V_1, and is V_2"),
        ("kvf_a;", "kvf_c;", "kvf_b was V_2, and is gone"),
    ],
)
def test_changed_exports_fail_unless_they_add_to_the_newest(tmp_path, first, second, complaint):
    script, library = tmp_path / "map", tmp_path / "library.so"
    script.write_text(f"V_1 {{ global: {first} local: *; }}; V_2 {{ global: {second} }} V_1;")
    subprocess.run(
        ["gcc", "-shared", f"-Wl,--version-script={script}", "-x", "c", "-o", library, "-"],
        input=b"void kvf_a(void) {} void kvf_b(void) {} void kvf_c(void) {}",
        check=True,
    )
    nothing = {"functions": {}, "constants": {}, "fields": {}, "sizes": {}}
    old = nothing | {"symbols": {"kvf_a": "V_1", "kvf_b": "V_2"}}
    found = list(c_interface.breaks(old, nothing | {"symbols": c_interface.symbols_of(library)}))
    assert complaint in "\n".join(found) if complaint else found == []


@pytest.mark.parametrize(
    ("wait", "is_compatible"),
    [
        (lambda self, timeout=None, more=1, *, yet_more=2: None, True),
        (lambda self, timeout=None, *, more: None, False),
        (lambda self, more=1, timeout=None: None, False),
        (lambda self, seconds=None: None, False),
        (lambda self, timeout=1: None, False),
        (lambda self, timeout: None, False),
        (lambda self, *, timeout=None: None, False),
        (lambda self, timeout=None, /: None, False),
        (property(lambda self: None), False),
    ],
)
def test_a_changed_signature_fails_unless_old_calls_still_work(monkeypatch, wait, is_compatible):
    monkeypatch.setattr(kvferry.Request, "wait", wait)
    assert [text.split()[0] for text in python_breaks()] == (
        [] if is_compatible else ["kvferry.Request.wait"]
    )


def test_a_lost_name_or_base_class_fails(monkeypatch):
    monkeypatch.delattr(kvferry.Agent, "name")
    monkeypatch.setattr(kvferry, "InvalidError", type("InvalidError", (kvferry.Error,), {}))
    assert python_breaks() == [
        "kvferry.Agent.name was present, and is gone",
        "kvferry.InvalidError no longer derives from ValueError",
    ]


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("KVFERRY_TCP_INTERFACES", "lo")


@pytest.mark.usefixtures("loopback")
@pytest.mark.parametrize("backend", ["TCP", "UCX"])
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_recorded_metadata_loads(path, backend):
    """Nothing is posted, since the sample's addresses may be anyone's by now."""
    sample = json.loads(path.read_text())
    writable, read_only = kvferry.Blocks(sample["writable"]), kvferry.Blocks(sample["read_only"])
    with kvferry.Agent("reader", backends=[backend]) as agent:
        peer = agent.add_peer(bytes.fromhex(sample["partial"]))
        assert peer == baselines.SAMPLE_AGENT
        assert len(agent.prepare(writable, peer=peer)) == 1
        with pytest.raises(kvferry.NotFoundError):
            agent.prepare(read_only, peer=peer)

        agent.add_peer(bytes.fromhex(sample["full"]))
        ours = np.zeros(int(read_only.rows[0, 1]), np.uint8)
        agent.register(ours)
        assert len(agent.prepare(read_only, peer=peer)) == 1
        with pytest.raises(kvferry.Error, match="read-only"):
            agent.write(ours, peer, read_only)


@pytest.mark.usefixtures("loopback")
def test_the_one_sample_has_todays_metadata_version():
    recorded = [bytes.fromhex(json.loads(path.read_text())["full"]) for path in SAMPLES]
    with kvferry.Agent("writer", backends=["TCP"]) as agent:
        today = baselines.version_of(agent.metadata())
    assert list(map(baselines.version_of, recorded)) == [today]
