"""Builds are slow, so each is made once and shared."""

import shutil
import sys
from pathlib import Path

import libucx
import pytest

pytest.register_assert_rewrite("installation")

from installation import CHECKOUT, DEVELOPER_PATH, Installation, only, run  # noqa: E402


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree, committed to a new repository that has also been built in."""
    root = tmp_path_factory.mktemp("repository")
    listing = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in listing.stdout.split("\0"):
        if (CHECKOUT / name).is_file():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, root / name)
    for folder in ("build", "dist"):
        (root / folder).mkdir(exist_ok=True)
        (root / folder / "leftover").touch()
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "--all"), (*author, "commit", "--message=Snapshot")):
        run("git", *command, cwd=root, GIT_CONFIG_GLOBAL="/dev/null")
    return root


@pytest.fixture(scope="session")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    program = "import mesonpy, sys; mesonpy.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", program, folder, cwd=repository, PATH=DEVELOPER_PATH)
    return only(folder.iterdir())


@pytest.fixture(scope="session")
def plain(sdist, tmp_path_factory):
    """An installation of the wheel that pip builds from the sdist."""
    folder = tmp_path_factory.mktemp("plain")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, sdist)
    return Installation(folder / "venv", only(folder.glob("*.whl")))


@pytest.fixture(scope="session")
def release_wheel():
    wheels = list(CHECKOUT.glob("dist/kvferry-*.whl"))
    assert len(wheels) == 1, "run `make wheel` first"
    return wheels[0]


@pytest.fixture(scope="session")
def release(release_wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("release"), release_wheel)


@pytest.fixture(scope="session")
def other_ucx():
    """The prefix of a UCX that no installation under test owns. It has no verbs."""
    return Path(libucx.__path__[0]).resolve()


@pytest.fixture(params=["plain", pytest.param("release", marks=pytest.mark.slow)])
def installed(request):
    """Each kind of wheel in turn."""
    return request.getfixturevalue(request.param)
