"""Descriptor lists as bytes, in NIXL's form: a plain pickle."""

import pickle
import pickletools

from kvferry.nixl._descriptors import list_from_state, nixlRegDList, nixlXferDList
from kvferry.nixl._errors import error, nixlMismatchError


def serialize(descs: nixlXferDList | nixlRegDList) -> bytes:
    if not isinstance(descs, nixlXferDList | nixlRegDList):
        raise TypeError(f"expected a descriptor list, not {type(descs).__name__}")
    return pickle.dumps(descs)


def deserialize(data: bytes) -> nixlXferDList | nixlRegDList:
    # The bytes come from the network, so the list's state is read out and nothing is unpickled.
    try:
        arguments = [argument for _, argument, _ in pickletools.genops(bytes(memoryview(data)))]
    except ValueError as cause:
        raise error(nixlMismatchError, f"the descriptor list is damaged: {cause}") from None
    states = [argument for argument in arguments if isinstance(argument, bytes)]
    if len(states) != 1:
        raise error(nixlMismatchError, "the bytes do not hold a descriptor list")
    return list_from_state(states[0])
