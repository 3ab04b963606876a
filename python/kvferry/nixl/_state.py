"""The pickled state of a descriptor list. It is NIXL's, so that lists pickled by NIXL load too.

After the opening, each field is a tag, a 64-bit length, that many bytes, and "|".
"""

import struct

import numpy as np

ROW_BYTES = 24

_OPENING = b"nixlSerDes|"
_LENGTH = struct.Struct("<Q")
_TRANSFER, _REGISTRATION = b"nixlBDList", b"nixlSDList"


def encode(mem_type: int, rows: bytearray, metas: list[bytes] | None) -> bytes:
    """`metas` is None for a transfer list."""
    packed = np.frombuffer(rows, np.uint64).astype("<u8", copy=False).tobytes()
    if metas is None:
        bodies = [packed] if packed else []
    else:
        bodies = [packed[i * ROW_BYTES : (i + 1) * ROW_BYTES] + m for i, m in enumerate(metas)]
    return b"".join(
        [
            _OPENING,
            _field(b"nixlDList", _TRANSFER if metas is None else _REGISTRATION),
            _field(b"t", mem_type.to_bytes(4, "little")),
            _field(b"n", _LENGTH.pack(len(rows) // ROW_BYTES)),
            *(_field(b"", body) for body in bodies),
        ]
    )


def is_registration(state: bytes) -> bool:
    return state.startswith(_OPENING + _field(b"nixlDList", _REGISTRATION))


def decode(state: bytes) -> tuple[int, bytearray, list[bytes] | None]:
    """The inverse of encode(). ValueError says what is wrong."""
    if not state.startswith(_OPENING):
        raise ValueError("it does not begin as one")
    reader = _Reader(state)
    kind = reader.field(b"nixlDList")
    mem_type = int.from_bytes(reader.field(b"t", 4), "little")
    count = int.from_bytes(reader.field(b"n", 8), "little")
    metas = None
    if kind == _TRANSFER:
        packed = reader.field(b"", count * ROW_BYTES) if count else b""
    elif kind == _REGISTRATION:
        bodies = [reader.field(b"") for _ in range(count)]
        packed = b"".join(body[:ROW_BYTES] for body in bodies)
        metas = [body[ROW_BYTES:] for body in bodies]
    else:
        raise ValueError("it is of an unknown kind")
    if len(packed) != count * ROW_BYTES or reader.position != len(state):
        raise ValueError(f"its length does not fit {count} descriptors")
    return mem_type, bytearray(np.frombuffer(packed, "<u8").astype(np.uint64).data), metas


def _field(tag: bytes, body: bytes) -> bytes:
    return b"".join([tag, _LENGTH.pack(len(body)), body, b"|"])


class _Reader:
    def __init__(self, state: bytes) -> None:
        self._state = state
        self.position = len(_OPENING)

    def field(self, tag: bytes, length: int | None = None) -> bytes:
        start = self.position + len(tag) + _LENGTH.size
        stop = start + int.from_bytes(self._state[start - _LENGTH.size : start], "little")
        if (
            not self._state.startswith(tag, self.position)
            or self._state[stop : stop + 1] != b"|"
            or length not in (None, stop - start)
        ):
            raise ValueError(f"the field at byte {self.position} is cut short or malformed")
        self.position = stop + 1
        return self._state[start:stop]
