import os

import pytest

pytest.register_assert_rewrite("evidence", "other_process")


@pytest.fixture(scope="session", autouse=True)
def ledger(tmp_path_factory):
    """Turns on telemetry for every agent of the run, and reads it."""
    from evidence import Ledger

    ledger = Ledger(tmp_path_factory.mktemp("telemetry"), os.environ["CLIENT_LIBRARY"])
    os.environ.update(ledger.environment)
    return ledger
