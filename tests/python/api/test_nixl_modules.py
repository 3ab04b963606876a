import ctypes

import pytest

from kvferry.nixl import _utils
from probes import run_script


def test_raw_memory():
    first, second = _utils.malloc_passthru(100), _utils.malloc_passthru(100)
    assert first % 4096 == second % 4096 == 0
    for address in (first, second):
        _utils.ba_buf(address, 100)
    assert ctypes.string_at(first, 100) == b"\xba" * 100
    ctypes.memset(second + 99, 0, 1)
    _utils.verify_transfer(first, second, 99)
    with pytest.raises(AssertionError, match="differ"):
        _utils.verify_transfer(first, second, 100)
    for address in (first, second):
        _utils.free_passthru(address)
    with pytest.raises(ValueError, match="-1"):
        _utils.malloc_passthru(-1)
    with pytest.raises(MemoryError):
        _utils.malloc_passthru(1 << 62)


@pytest.mark.parametrize(
    ("level", "shown", "warns"),
    [
        ("", ["INFO", "ERROR"], True),
        ("trace", ["DEBUG", "INFO", "ERROR"], True),
        ("ERROR", ["ERROR"], False),
        ("loud", ["WARNING", "INFO", "ERROR"], True),
    ],
)
def test_log_level(monkeypatch, level, shown, warns):
    monkeypatch.setenv("NIXL_LOG_LEVEL", level)
    result = run_script("""
        from kvferry import nixl
        logger = nixl.get_logger("_mine")
        assert logger.name == "nixl.mine" and logger is nixl.get_logger("mine")
        for log in (logger.debug, logger.info, logger.error):
            log("text")
        nixl.nixl_agent("logged", nixl.nixl_agent_config(backends=["PIGEON"]))
    """)
    assert result.returncode == 0, result.stderr
    assert [line.split()[3] for line in result.stdout.splitlines()] == shown
    assert ("skipping the backend PIGEON" in result.stderr) == warns
