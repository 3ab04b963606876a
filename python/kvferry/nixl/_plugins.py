"""The installed backends, as NIXL's plugins."""

from kvferry import _core
from kvferry._backends import until_none
from kvferry.nixl._enums import nixl_mem_t

BACKEND_ALIASES = {"UCCL": "SPRAY"}


def available() -> list[str]:
    listing = until_none(_core.backend_describe)
    names = [name for name, _, _, unavailable, *_ in listing if unavailable is None]
    return names + [alias for alias, name in BACKEND_ALIASES.items() if name in names]


def preferred() -> list[str]:
    """Those that suit this host's hardware better than UCX does."""
    return [name for name, *_, is_preferred in until_none(_core.backend_describe) if is_preferred]


def mem_types_of(backend: str) -> list[str]:
    masks = {name: mask for name, _, _, _, mask, _ in until_none(_core.backend_describe)}
    mask = masks.get(backend.upper()) or masks[BACKEND_ALIASES[backend.upper()]]
    return [mem_type.name for mem_type in nixl_mem_t if mask >> mem_type & 1]


def why_unavailable(backend: str) -> str:
    for name, _, _, reason, *_ in until_none(_core.backend_describe):
        if name == backend:
            return f"cannot be used: {reason}"
    return "is not installed"
