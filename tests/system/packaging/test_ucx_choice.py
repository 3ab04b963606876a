"""KVFERRY_UCX, and the warning about NICs that the chosen UCX cannot drive."""

import pytest
from installation import SHORT_BENCH, run, ucx_in


def test_a_prefix_can_be_chosen(installed, other_ucx):
    installed.assert_transfers_through(other_ucx / "lib", KVFERRY_UCX=str(other_ucx))


def test_the_system_can_be_chosen(installed, other_ucx):
    folder = other_ucx / "lib"
    installed.assert_transfers_through(folder, KVFERRY_UCX="system", LD_LIBRARY_PATH=str(folder))


def test_the_system_is_never_the_packaged_ucx(installed):
    info = installed.run("kvferry", "info", KVFERRY_UCX="system").stdout
    if "Unavailable: KVFERRY_UCX is 'system': libucp.so.0" not in info:
        assert "UCX: " in info
        assert str(installed.root) not in info


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("sytem", "it takes 'system', or the absolute path"),
        ("opt/ucx", "it takes 'system', or the absolute path"),
        ("/nowhere", "there is no libucp.so.0"),
        ("/" + "long/" * 2000, "there is no libucp.so.0"),
    ],
    ids=["misspelt", "relative", "missing", "long"],
)
def test_a_bad_choice_is_refused(installed, choice, cause):
    result = installed.run("kvferry", *SHORT_BENCH, check=False, KVFERRY_UCX=choice)
    assert result.returncode == 2
    assert f"KVFERRY_UCX is '{choice[:20]}" in result.stderr
    assert cause in result.stderr


def test_a_damaged_prefix_is_refused(installed, tmp_path):
    (tmp_path / "lib64").mkdir()
    for name in ("libucp.so.0", "libucm.so.0"):
        (tmp_path / "lib64" / name).write_text("not a library")
    info = installed.run("kvferry", "info", KVFERRY_UCX=str(tmp_path)).stdout
    assert f"Unavailable: KVFERRY_UCX is '{tmp_path}': {tmp_path}/lib64/libucm.so.0" in info


def test_a_choice_that_comes_too_late_is_refused(plain, other_ucx):
    program = "import libucx, kvferry; libucx.load_library(); kvferry.Agent('a', backends=['UCX'])"
    result = plain.run("python", "-c", program, check=False, KVFERRY_UCX=str(other_ucx))
    assert "already loaded another libucm.so.0" in result.stderr


@pytest.fixture
def with_nics(tmp_path):
    """Runs a command in a mount namespace whose sysfs shows a live NIC and an unplugged one."""
    unshare = ("unshare", "--map-root-user", "--mount")
    if run(*unshare, "true", check=False).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    for nic, state in (("live0", "4: ACTIVE"), ("unplugged0", "1: DOWN")):
        port = tmp_path / "infiniband" / nic / "ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(state + "\n")
    (tmp_path / "net").mkdir()
    script = 'mount --rbind /sys/class/net "$0/net" && mount --rbind "$0" /sys/class && exec "$@"'
    return lambda *command: run(*unshare, "sh", "-c", script, tmp_path, *command)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("plain", "it has no verbs module"),
        pytest.param("release", "its libibverbs has no provider", marks=pytest.mark.slow),
    ],
)
def test_a_live_nic_that_ucx_cannot_drive_gets_one_warning(request, with_nics, name, cause):
    installed = request.getfixturevalue(name)
    info = with_nics(installed.bin / "kvferry", "info")
    version, library = ucx_in(info.stdout)
    warning = f"UCX {version} ({library}) cannot drive the RDMA NIC live0: {cause}"
    program = "import kvferry; kvferry.Agent('first').close(); kvferry.Agent('second').close()"
    for result in (info, with_nics(installed.bin / "python", "-c", program)):
        assert result.stderr.count(warning) == 1
        assert "unplugged0" not in result.stderr
