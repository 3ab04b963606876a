"""The wheels that `make wheel` leaves in dist/."""

import re
import sysconfig
from email import message_from_string
from pathlib import Path

import pytest
from aws_mocks import ISOLATED
from installation import CHECKOUT, Installation, folders_of, only, run

pytestmark = pytest.mark.slow

CONDA_UCX = CHECKOUT / "build/wheel/libraries"
WITH_WEB_IDENTITY = """
import ctypes, pathlib, sys
support, other_copy, certificate = sys.argv[1:]
ctypes.CDLL(other_copy, ctypes.RTLD_GLOBAL)
sys.path.append(support)
import aws_mocks, kvferry
aws = aws_mocks.Aws(pathlib.Path(certificate))
with open("config", "w") as config:
    config.write(f"[default]\\nendpoint_url = {aws.url}\\nca_bundle = {certificate}\\n")
    config.write("role_arn = role\\nweb_identity_token_file = config\\n")
with kvferry.Agent("me", backends={"OBJ": {"bucket": "cache"}}) as agent:
    assert agent.query("OBJ", "key")[0] and aws.signers == ["KEY1"]
    print(open("/proc/self/maps").read())
"""
GLIBC = re.compile(r"lib(c|dl|m|pthread|rt)\.so\.\d|ld-linux.*")


def binaries(release):
    return [*release.package.glob("kvferry*"), *release.site.glob("kvferry*/**/*.so*")]


def test_it_transfers_through_its_own_ucx(release):
    assert release.distributions() - {"pip", "setuptools"} == {"kvferry", "numpy"}
    release.assert_transfers_through(release.site / "kvferry.libs/lib")


def test_the_two_wheels_install_together(release_wheel, tmp_path):
    installed = Installation(tmp_path, release_wheel, only(CHECKOUT.glob("dist/nixl-*.whl")))
    installed.assert_answers_to_nixl()
    installed.run("pip", "check")


def test_it_bundles_the_modules_and_no_cuda(release):
    names = {path.name.partition(".")[0] for path in binaries(release)}
    assert {"libuct_ib", "libuct_ib_mlx5", "libuct_cuda", "libibverbs", "libmlx5"} <= names
    assert not {"libcuda", "libcudart", "libnvidia-ml"} & names


def test_its_verbs_modules_load(release):
    loaded = {Path(path).name.partition(".")[0] for path in release.transfer()["libraries"]}
    assert {"libuct_ib", "libuct_ib_efa", "libuct_ib_mlx5", "libuct_rdmacm"} <= loaded


def test_it_needs_only_what_the_docs_say(release):
    present = {path.name for path in binaries(release)}
    wanted = {
        name
        for path in binaries(release)
        if path.name != "libkvferry_ucx.so"  # serves KVFERRY_UCX
        for name in re.findall(r"NEEDED.*\[(.+)\]", run("readelf", "-d", path).stdout)
    }
    from_host = {name.partition(".")[0] for name in wanted - present if not GLIBC.fullmatch(name)}
    assert from_host == {"libcuda", "libcudart", "libnvidia-ml", "libcurl"}


def test_every_bundled_symbol_is_found(release):
    """The CUDA modules cannot be loaded without a driver, so this reads their tables."""

    def symbols(selection):
        listing = run("nm", "--dynamic", selection, *binaries(release)).stdout
        return set(re.findall(r" (kvferry_\w+)", listing))

    undefined = symbols("--undefined-only")
    assert {"kvferry_ucp_init_version", "kvferry_mlx5dv_init_obj"} <= undefined
    assert undefined <= symbols("--defined-only")


def test_its_tag_covers_the_glibc_that_it_needs(release, release_wheel):
    versions = run("readelf", "--version-info", *binaries(release)).stdout
    newest = max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions)))
    promised = min(map(int, re.findall(r"manylinux_2_(\d+)_", release_wheel.name)))
    assert newest <= promised


def test_it_remembers_no_path_of_its_build(release):
    for path in binaries(release):
        assert bytes(CHECKOUT) not in path.read_bytes(), path


def test_it_carries_the_licences(release):
    info = only(release.site.glob("kvferry-*.dist-info"))
    metadata = message_from_string((info / "METADATA").read_text())
    assert "LGPL-2.1-or-later" in metadata["License-Expression"]
    covered = {
        Path(name).parent.name
        for name in metadata.get_all("License-File")
        if re.search("(?i)copyright", (info / "licenses" / name).read_text())
    }
    bundled = {"jansson", "libnl", "liburing", "rdma-core", "ucx", "xxhash", "openssl", "s2n"}
    bundled |= {
        f"aws-c-{name}"
        for name in ("auth", "cal", "common", "compression", "http", "io", "sdkutils")
    }
    assert covered == {"", *bundled}


def test_it_takes_no_symbol_from_another_ucx_and_gives_none(release, tmp_path):
    """As when torch has loaded MPI: UCX and libibverbs are in the global scope before us."""
    others = [str(CONDA_UCX / "lib" / name) for name in ("libucp.so.0", "libibverbs.so.1")]
    prelude = f"import ctypes\nfor path in {others}: ctypes.CDLL(path, ctypes.RTLD_GLOBAL)"
    report = release.transfer(prelude, LD_DEBUG="bindings", LD_DEBUG_OUTPUT=str(tmp_path / "ld"))
    assert report["backend"] == "UCX"
    assert folders_of(report["libraries"]) == {
        (CONDA_UCX / "lib").resolve(),
        release.site / "kvferry.libs/lib",
    }

    log = "".join(path.read_text() for path in tmp_path.iterdir())
    bindings = set(re.findall(r"binding file (\S+) \[0\] to (\S+) ", log))
    ours = [pair for pair in bindings if any(str(release.site / "kvferry") in end for end in pair)]
    assert any("libucp.kvferry" in provider for _, provider in ours)
    assert [pair for pair in ours if any(str(CONDA_UCX) in end for end in pair)] == []


def test_it_fetches_credentials_beside_another_copy_of_aws_libraries(release, tmp_path):
    """As when pyarrow or awscrt came first."""
    request = "openssl req -x509 -nodes -newkey rsa:2048 -keyout key.pem -out cert.pem -subj /CN=a"
    run(*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", cwd=tmp_path)
    other_copy = CONDA_UCX / "lib/libaws-c-sdkutils.so"
    arguments = (CHECKOUT / "tests/support", other_copy, tmp_path / "cert.pem")
    settings = [f"HOME={tmp_path}", "AWS_CONFIG_FILE=config"]
    program = (release.bin / "python", "-c", WITH_WEB_IDENTITY, *arguments)
    maps = run(*ISOLATED, "env", "-i", *settings, *program, cwd=tmp_path).stdout
    assert set(re.findall(r"kvferry\.libs/lib/(lib[\w-]+)", maps)) == {
        "libaws-c-common",
        "libaws-c-sdkutils",
    }


def test_it_ignores_another_ucx_on_the_library_path(release, other_ucx):
    folder = release.site / "kvferry.libs/lib"
    release.assert_transfers_through(folder, LD_LIBRARY_PATH=str(other_ucx / "lib"))


def test_it_runs_beside_torch_and_a_real_nixl(release):
    nixl_site = only(CHECKOUT.glob("build/nixl/lib/python*/site-packages")).resolve()
    prelude = (
        f"import sys; sys.path += {[sysconfig.get_path('platlib'), str(nixl_site)]}\n"
        "import torch, nixl_cu12._api as nixl\n"
        "agent = nixl.nixl_agent('real', nixl.nixl_agent_config(backends=['UCX']))\n"
        "agent.register_memory(tensor := torch.zeros(1024))"
    )
    report = release.transfer(prelude, NIXL_LOG_LEVEL="ERROR")
    assert report["backend"] == "UCX"
    folders = folders_of(report["libraries"])
    assert {nixl_site / "nixl_cu12.libs", release.site / "kvferry.libs/lib"} <= folders
