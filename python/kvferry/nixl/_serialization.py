"""Descriptor lists as bytes, in NIXL's form: a plain pickle."""

import itertools
import pickle
import pickletools

from kvferry.nixl._descriptors import list_from_state, nixlRegDList, nixlXferDList
from kvferry.nixl._errors import error, nixlMismatchError

_MAX_OPCODES = 32  # A list's pickle has about half as many, however long the list is.


def serialize(descs: nixlXferDList | nixlRegDList | None) -> bytes:
    if not isinstance(descs, nixlXferDList | nixlRegDList | None):
        raise TypeError(f"expected a descriptor list or None, not {type(descs).__name__}")
    return pickle.dumps(descs)


def deserialize(data: bytes) -> nixlXferDList | nixlRegDList | None:
    # The bytes come from the network, so the list's state is read out and nothing is unpickled.
    try:
        steps = list(itertools.islice(pickletools.genops(bytes(memoryview(data))), _MAX_OPCODES))
    except ValueError as cause:
        raise error(nixlMismatchError, f"the descriptor list is damaged: {cause}") from None
    names = [opcode.name for opcode, _, _ in steps if opcode.name not in ("PROTO", "FRAME")]
    if names == ["NONE", "STOP"]:
        return None
    states = [argument for _, argument, _ in steps if isinstance(argument, bytes)]
    if len(states) != 1 or names[-2:] != ["BUILD", "STOP"]:
        raise error(nixlMismatchError, "the bytes do not hold a descriptor list")
    return list_from_state(states[0])
