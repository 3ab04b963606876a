import os

import pytest
from evidence import Ledger


@pytest.fixture(scope="session", autouse=True)
def ledger(tmp_path_factory):
    """Turns on telemetry for every agent of the run, and reads it."""
    ledger = Ledger(tmp_path_factory.mktemp("telemetry"), os.environ["CLIENT_LIBRARY"])
    os.environ.update(ledger.environment)
    return ledger
