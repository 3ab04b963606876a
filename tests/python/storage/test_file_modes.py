"""Who may open the files that are created."""

import os
import stat

import pytest
from storing import storage_agent

import kvferry


@pytest.fixture(autouse=True)
def _no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("setting", "file", "folder"),
    [("", 0o600, 0o700), ("640", 0o640, 0o750), ("0o666", 0o666, 0o777)],
)
def test_new_files_are_private_unless_the_setting_shares_them(
    tmp_path, monkeypatch, setting, file, folder
):
    monkeypatch.setenv("KVFERRY_FILE_MODE", setting)
    monkeypatch.setenv("NIXL_TELEMETRY_DIR", str(tmp_path / "events"))
    (tmp_path / "old").touch(0o604)
    with kvferry.Agent("me", backends=["POSIX"], telemetry=True) as agent:
        for name in "new", "old":
            agent.register_file(tmp_path / name, "create")
    modes = [mode_of(tmp_path / name) for name in ("new", "events/me", "events", "old")]
    assert modes == [file, file, folder, 0o604]


@pytest.mark.parametrize("setting", ["rw", "0680", "0400", "0755", "4600", "416"])
def test_a_bad_mode_is_refused(monkeypatch, setting):
    monkeypatch.setenv("KVFERRY_FILE_MODE", setting)
    with pytest.raises(kvferry.Error, match=f"KVFERRY_FILE_MODE is '{setting}'"):
        storage_agent("POSIX")
