"""NIXL's Python interface, which both libraries offer, called as vLLM calls it."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def load(library: str) -> Any:
    return importlib.import_module("nixl._api" if library == "nixl" else "kvferry.nixl")


def rows_of(address: int, offsets: Any, lengths: ArrayLike, device: int = 0) -> NDArray[np.uint64]:
    """Descriptors of blocks, in the form that `kvferry.Blocks` takes too."""
    rows = np.empty((len(offsets), 3), np.uint64)
    rows[:, 0], rows[:, 1], rows[:, 2] = offsets, lengths, device
    rows[:, 0] += np.uint64(address)
    return rows


def transfer(agent: Any, handle: Any) -> None:
    """Posts a request, and polls it in a tight loop until it is done."""
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    if state != "DONE":
        raise RuntimeError(f"a request ended as {state}")
