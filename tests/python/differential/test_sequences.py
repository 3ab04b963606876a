import os

import pytest
from installations import report_of

SEEDS = os.environ.get("DIFFERENTIAL_SEEDS", "1 2 3 4 5 6 7 8").split()


@pytest.fixture(scope="module")
def on_nixl():
    return report_of("play.py", "nixl", *SEEDS)


@pytest.mark.parametrize("same_host", ["1", "0"], ids=["shared_memory", "network"])
def test_random_calls_have_nixls_outcomes(on_nixl, same_host):
    on_kvferry = report_of("play.py", "kvferry.nixl", *SEEDS, KVFERRY_SAME_HOST=same_host)
    for seed in SEEDS:
        for step, (theirs, ours) in enumerate(zip(on_nixl[seed], on_kvferry[seed], strict=True)):
            assert ours == theirs, f"seed {seed}, step {step}"


def test_the_calls_both_succeed_and_fail(on_nixl):
    steps = [step for record in on_nixl.values() for step in record]
    seen = {(method, outcome.startswith("raises")) for method, _, outcome in steps}
    for method in (
        "add_remote_agent",
        "deregister_memory",
        "prep_xfer_dlist",
        "make_prepped_xfer",
        "initialize_xfer",
        "transfer",
        "send_notif",
    ):
        assert {(method, False), (method, True)} <= seen
    assert sum(method == "memory" for method, _, _ in steps) > 20 * len(SEEDS)
