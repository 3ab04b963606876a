"""Turns the many things that NIXL takes as descriptors into lists."""

import weakref
from typing import Any, TypeVar

import numpy as np

from kvferry._memory import is_dense, is_tensor, tensor_memory
from kvferry.nixl._descriptors import nixlRegDList, nixlRemoteDList, nixlXferDList
from kvferry.nixl._enums import MEM_TYPES, nixl_mem_t
from kvferry.nixl.logging import logger

DescList = TypeVar("DescList", nixlXferDList, nixlRegDList, nixlRemoteDList)


class UnusableDescriptors(TypeError):
    """Input for which NIXL's converters return None, and the call that gets the None fails."""


def _tensors_in(descs: object) -> list[Any]:
    if is_tensor(descs):
        return [descs]
    return list(descs) if isinstance(descs, list | tuple) and descs and is_tensor(descs[0]) else []


def mem_type_named(name: str | None) -> nixl_mem_t:
    if name is None:
        raise UnusableDescriptors("mem_type is needed unless the descriptors are tensors")
    if name not in MEM_TYPES:
        raise KeyError(f"mem_type {name!r} is none of {', '.join(MEM_TYPES)}")
    return MEM_TYPES[name]


def to_list(kind: type[DescList], descs: Any, mem_type: str | None) -> DescList:
    if isinstance(descs, kind):
        return descs
    if kind is nixlRemoteDList and (isinstance(descs, np.ndarray) or _tensors_in(descs)):
        raise UnusableDescriptors("a nixlRemoteDList is made from tuples that name an agent")
    if tensors := _tensors_in(descs):
        return _from_tensors(kind, tensors)
    if isinstance(descs, np.ndarray):
        if descs.ndim != 2 or descs.shape[1] != 3:
            raise UnusableDescriptors(f"an array of descriptors must be N x 3, not {descs.shape}")
    elif not isinstance(descs, list | tuple):
        raise UnusableDescriptors(f"a {type(descs).__name__} cannot serve as a {kind.__name__}")
    elif not descs:
        raise IndexError("the list of descriptors is empty")
    elif not isinstance(descs[0], tuple) or len(descs[0]) != kind._WIDTH:
        raise UnusableDescriptors(
            f"a {kind.__name__} is made from tuples of {kind._WIDTH}, not from {descs[0]!r}"
        )
    return kind(mem_type_named(mem_type), descs)


def list_or_none(kind: type[DescList], descs: Any, mem_type: str | None) -> DescList | None:
    try:
        return to_list(kind, descs, mem_type)
    except UnusableDescriptors as reason:
        logger.error("%s", reason)
        return None


def _descriptor_of(tensor: Any) -> tuple[int, int, int, bytes]:
    return *tensor_memory(tensor).row, b""


def _from_tensors(kind: type[DescList], tensors: list[Any]) -> DescList:
    device = tensors[0].device
    on_host = device.type == "cpu"
    descs: list[Any] = []
    for position, tensor in enumerate(tensors):
        if not is_tensor(tensor) or tensor.device != device:
            raise UnusableDescriptors(f"item {position} is not a tensor on device '{device}'")
        if not is_dense(tensor):
            raise UnusableDescriptors(f"tensor {position} is not contiguous")
        descs.append(_descriptor_of(tensor)[: kind._WIDTH])
    made = kind(nixl_mem_t.DRAM_SEG if on_host else nixl_mem_t.VRAM_SEG, descs)
    if isinstance(made, nixlRegDList):
        made._storages = {
            desc[:3]: weakref.ref(tensor.untyped_storage())
            for desc, tensor in zip(descs, tensors, strict=True)
        }
    return made
