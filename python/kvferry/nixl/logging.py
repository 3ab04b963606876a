"""NIXL's loggers. Unlike NIXL's own set-up, this leaves the rest of `logging` as it was."""

import functools
import logging
import os
import sys
from typing import Any, TextIO

__all__ = ["LOGGING_CONFIG", "get_logger", "set_log_level_by_env", "setup_logging"]

_FORMAT = "%(asctime)s NIXL %(levelname)-7s %(filename)s:%(lineno)d %(message)s"
_DATE_FORMAT = "%Y-%m-%d %H:%M:%S"
_LEVELS = {
    "TRACE": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "WARNING": logging.WARNING,
    "ERROR": logging.ERROR,
    "FATAL": logging.CRITICAL,
}

# What setup_logging() does, for callers of logging.config.dictConfig().
LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"simpleFormatter": {"format": _FORMAT, "datefmt": _DATE_FORMAT}},
    "handlers": {
        "consoleHandler": {
            "class": "logging.StreamHandler",
            "formatter": "simpleFormatter",
            "stream": "ext://sys.stdout",
        }
    },
    "loggers": {"nixl": {"level": "INFO", "handlers": ["consoleHandler"], "propagate": False}},
}


class _Console(logging.StreamHandler[TextIO]):
    def handleError(self, record: logging.LogRecord) -> None:
        if os.environ.get("NIXL_DEBUG_LOGGING", "").lower() in ("1", "true", "yes"):
            super().handleError(record)


def set_log_level_by_env(nixl_logger: logging.Logger) -> None:
    name = os.environ.get("NIXL_LOG_LEVEL", "").strip()
    if name.upper() in _LEVELS:
        nixl_logger.setLevel(_LEVELS[name.upper()])
    elif name:
        nixl_logger.warning(
            "ignoring NIXL_LOG_LEVEL=%s: it is none of %s", name, ", ".join(_LEVELS)
        )


@functools.cache
def setup_logging() -> None:
    console = _Console(sys.stdout)
    console.setFormatter(logging.Formatter(_FORMAT, _DATE_FORMAT))
    parent = logging.getLogger("nixl")
    parent.addHandler(console)
    parent.setLevel(logging.INFO)
    parent.propagate = False
    set_log_level_by_env(parent)


def get_logger(name: str) -> logging.Logger:
    setup_logging()
    return logging.getLogger(f"nixl.{name.lstrip('_')}")


# kvferry's own warnings. They follow the application's handlers, or else go to stderr.
logger = logging.getLogger("kvferry.nixl")
set_log_level_by_env(logger)
