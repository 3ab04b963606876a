"""The typed API's switch. tests/python/telemetry covers the exporters themselves."""

import pytest

import kvferry


@pytest.mark.parametrize("telemetry", [False, True])
def test_the_exporter_runs_only_when_asked_for(telemetry, tmp_path, monkeypatch):
    monkeypatch.delenv("NIXL_TELEMETRY_EXPORTER", raising=False)
    monkeypatch.setenv("NIXL_TELEMETRY_DIR", str(tmp_path))
    with kvferry.Agent("counted", backends=["TCP"], telemetry=telemetry) as agent:
        agent.register(bytearray(0xABCDE))
        rings = {ring.name: ring.read_bytes() for ring in tmp_path.iterdir()}
    assert list(rings) == (["counted"] if telemetry else [])
    if telemetry:
        assert (0xABCDE).to_bytes(8, "little") in rings["counted"]
