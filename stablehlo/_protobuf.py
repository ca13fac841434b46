"""Dropping a field from a serialised protobuf message, without its schema."""

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def without_field(message: bytes, number: int) -> bytes:
    kept, start = [], 0
    while start < len(message):
        tag, end = _read_varint(message, start)
        field, wire_type = divmod(tag, 8)
        if wire_type in (_VARINT, _LENGTH_DELIMITED):
            value, end = _read_varint(message, end)
            end += value if wire_type == _LENGTH_DELIMITED else 0
        else:
            end += _FIXED_SIZES[wire_type]
        if field != number:
            kept.append(message[start:end])
        start = end
    return b"".join(kept)


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    end = next(at for at in range(start, len(message)) if message[at] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(message[start:end])), end
