"""The C library as `meson install` leaves it."""

import re
import shlex
import shutil

import pytest
from installation import CHECKOUT, DEVELOPER_PATH, SHORT_BENCH, only, route_in, run, ucx_in


def meson(*arguments, **options):
    return run("meson", *arguments, PATH=DEVELOPER_PATH, **options)


@pytest.fixture(scope="module")
def prefix(other_ucx, tmp_path_factory):
    """Built against a UCX that pkg-config finds, as it would the system's."""
    work = tmp_path_factory.mktemp("meson")
    (work / "ucx.pc").write_text(
        f"libdir={other_ucx}/lib\nName: ucx\nDescription: UCX\nVersion: 1.22.0\n"
        f"Libs: -L${{libdir}} -lucp -luct -lucs\nCflags: -I{other_ucx}/include\n"
    )
    options = ("--buildtype=plain", f"--prefix={work}/prefix", "-Ducx_path=system")
    meson("setup", work / "build", CHECKOUT, *options, PKG_CONFIG_PATH=str(work))
    meson("install", "-C", work / "build")
    shutil.rmtree(work / "build")
    return work / "prefix"


def pkg_config(prefix, *arguments):
    folder = only(prefix.rglob("kvferry.pc")).parent
    return shlex.split(run("pkg-config", *arguments, "kvferry", PKG_CONFIG_PATH=str(folder)).stdout)


def test_a_c_program_builds_and_transfers(prefix, tmp_path):
    flags = pkg_config(prefix, "--cflags", "--libs")
    run("cc", CHECKOUT / "examples/transfer.c", *flags, "-o", tmp_path / "transfer")
    libdir = only(pkg_config(prefix, "--variable=libdir"))
    output = run(tmp_path / "transfer", LD_LIBRARY_PATH=libdir).stdout
    assert "read 4 pages by the route relay\n" in output


def test_each_header_compiles_alone(prefix):
    names = {header.name for header in CHECKOUT.glob("include/kvferry/*.h")}
    assert "kvferry.h" in names
    flags = ("-std=c11", "-Wall", "-Wpedantic", "-Werror", *pkg_config(prefix, "--cflags"))
    for name in names:
        run("cc", *flags, "-fsyntax-only", "-include", f"kvferry/{name}", "-xc", "/dev/null")


def test_the_command_runs_with_the_ucx_of_the_build(prefix, other_ucx):
    command = prefix / "bin/kvferry"
    assert run(command, "--version").stdout.split()[1:] == pkg_config(prefix, "--modversion")
    assert ucx_in(run(command, "info").stdout)[1].parent == other_ucx / "lib"
    assert route_in(run(command, *SHORT_BENCH).stdout) == "relay"


def test_a_prefix_without_ucx_is_refused(tmp_path):
    result = meson("setup", tmp_path / "build", CHECKOUT, f"-Ducx_path={tmp_path}", check=False)
    assert result.returncode != 0
    assert f"include/ucp/api/ucp.h under it: {tmp_path}" in result.stdout


def test_a_build_without_libraries_names_each_missing_part_and_its_cure(tmp_path):
    cures = {
        "The UCX backend": "UCX 1.19",
        "The SPRAY backend": "libxxhash-dev",
        "AF_XDP for SPRAY": "libxdp-dev",
        "EFA, through libfabric": "libfabric-dev",
        "The OBJ backend": "libcurl4-openssl-dev",
        "AWS credentials": "aws-c-auth",
        "etcd": "libjansson-dev",
        "io_uring": "liburing-dev",
        "JSON in kvferry bench": "libjansson-dev",
    }
    build, bare = tmp_path / "build", {"PKG_CONFIG_LIBDIR": str(tmp_path), "CMAKE": "false"}
    setup = meson("setup", build, CHECKOUT, "--buildtype=plain", **bare).stdout
    meson("compile", "-C", build, "kvferry:executable")
    info = run(build / "cli/kvferry", "info").stdout.partition("Missing")[2]
    doctor = run(build / "cli/kvferry", "doctor", "--only=install").stdout
    for part, cure in cures.items():
        assert re.search(f"WARNING: {part}.*{cure}", setup)
        assert re.search(f"{part}.*\n.*{cure}", info)
        assert re.search(f"missing: {part}.*\n.*{cure}", doctor)

    strict = meson(
        "setup", "--reconfigure", "-Dall_parts=true", build, check=False, cwd=CHECKOUT, **bare
    )
    assert strict.returncode != 0
    assert "all_parts is set" in strict.stdout
