"""Installing with pip from source, which takes UCX from PyPI."""

import tarfile
from pathlib import PurePath

import pytest
from installation import Installation


def test_the_sdist_holds_sources_alone(sdist):
    with tarfile.open(sdist) as archive:
        top_level = {PurePath(member.name).parts[1] for member in archive if member.isfile()}
    assert {"PKG-INFO", "LICENSE", "compat", "meson.build", "src"} <= top_level
    assert not {"build", "dist"} & top_level


def test_a_wheel_transfers_through_ucx(plain):
    plain.assert_transfers_through(plain.site / "libucx/lib")


def test_a_wheel_remembers_no_path_of_its_build(plain):
    for library in plain.package.rglob("*.so*"):
        assert b"pip-build-env" not in library.read_bytes(), library


def test_the_import_name_can_follow(plain, repository):
    assert "No module named 'nixl'" in plain.run("python", "-c", "import nixl", check=False).stderr
    plain.install(f"git+{repository.as_uri()}#subdirectory=compat/nixl")
    plain.assert_answers_to_nixl()
    plain.run("pip", "check")


@pytest.mark.slow
def test_the_sdist_transfers_through_ucx(sdist, tmp_path):
    installed = Installation(tmp_path, sdist)
    installed.assert_transfers_through(installed.site / "libucx/lib")
