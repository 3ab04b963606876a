"""The release wheel, installed alone, on Soft-RoCE. The guest is slow, so it boots once."""

import json
import re

import pytest
from installation import CHECKOUT, HERE, SHORT_BENCH, folders_of, route_in, run

pytestmark = pytest.mark.guest

MTU = 4096


@pytest.fixture(scope="module")
def sections(release, other_ucx):
    output = run(
        *(CHECKOUT / "tests/support/guest/guest.sh", HERE / "in_guest.sh", release.root, other_ucx),
        *SHORT_BENCH,
        UCX_NET_DEVICES="rxe0:1",
        UCX_TLS="rc_verbs,ud_verbs",
    ).stdout
    _, *parts = re.split(r"^== (.+)\n", output, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_info_lists_the_nic_without_a_warning(sections):
    assert "rxe0:1 rc_verbs" in sections["info"]
    assert "warn" not in sections["info"].lower()


def test_bench_goes_by_put(sections):
    assert route_in(sections["bench"]) == "direct"


def test_python_reads_through_the_nic(sections):
    report = json.loads(sections["transfer"])
    assert (report["backend"], report["route"]) == ("UCX", "direct")
    assert report["packets"] >= report["nbytes"] // MTU


def test_every_library_is_the_wheels(sections, release):
    libraries = json.loads(sections["transfer"])["libraries"]
    assert folders_of(libraries) == {release.site / "kvferry.libs/lib"}
    for name in ("libucp", "libuct_ib", "libibverbs", "librxe"):
        assert any(f"/{name}" in library for library in libraries)


def test_a_ucx_without_verbs_gets_a_warning(sections):
    assert "cannot drive the RDMA NIC rxe0: it has no verbs module" in sections["without verbs"]
