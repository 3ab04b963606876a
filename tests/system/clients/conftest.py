import os

import pytest

pytest.register_assert_rewrite("evidence", "other_process")


@pytest.fixture(scope="session", autouse=True)
def counters(tmp_path_factory):
    """Turns on telemetry for every agent of the run, and reads it."""
    from evidence import Counters

    counters = Counters(tmp_path_factory.mktemp("telemetry"), os.environ["CLIENT_LIBRARY"])
    os.environ.update(counters.environment)
    return counters
