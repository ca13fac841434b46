"""Editing a serialised protobuf message, without its schema."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping

Change = Callable[[bytes], bytes]

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def without_fields(numbers: Container[int], message: bytes) -> bytes:
    kept = (message[at:end] for tag, at, _, end in _fields(message) if tag >> 3 not in numbers)
    return b"".join(kept)


def rewritten(changes: Mapping[int, Change], message: bytes) -> bytes:
    """`message` with a change made to each of the length-delimited fields that have one."""
    parts: list[bytes] = []
    done = 0
    for tag, start, content, end in _fields(message):
        if tag & 7 == _LENGTH_DELIMITED and (change := changes.get(tag >> 3)):
            new = change(message[content:end])
            parts += message[done:start], pack((tag, len(new))), new
            done = end
    return b"".join((*parts, message[done:]))


def pack(numbers: Iterable[int]) -> bytes:
    packed = bytearray()
    for number in numbers:
        while number >= 0x80:
            packed.append(number & 0x7F | 0x80)
            number >>= 7
        packed.append(number)
    return bytes(packed)


def unpack(packed: bytes) -> Iterator[int]:
    at = 0
    while at < len(packed):
        number, at = _read_varint(packed, at)
        yield number


def _fields(message: bytes) -> Iterator[tuple[int, int, int, int]]:
    """The tag of each field, and where it starts, its content starts, and it ends."""
    start = 0
    while start < len(message):
        tag, content = _read_varint(message, start)
        if tag & 7 == _VARINT:
            _, end = _read_varint(message, content)
        elif tag & 7 == _LENGTH_DELIMITED:
            length, content = _read_varint(message, content)
            end = content + length
        else:
            end = content + _FIXED_SIZES[tag & 7]
        yield tag, start, content, end
        start = end


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    """The number that starts `at`, and where it ends."""
    number = shift = 0
    while (byte := message[at]) >= 0x80:
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1
