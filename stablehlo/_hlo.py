"""Editing a serialised `HloModuleProto`."""

import functools
from collections.abc import Mapping

from stablehlo._protobuf import Change, pack, rewritten, unpack, without_fields

# Fields of a module, a computation, an instruction, a program's shape, a literal and a shape.
_COMPUTATIONS, _PROGRAM_SHAPE, _MODULE_ID, _STACK_FRAMES = 3, 4, 5, 17
_INSTRUCTIONS = 2
_SHAPE, _METADATA, _LITERAL = 3, 7, 8
_PARAMETERS, _RESULT = 1, 2
_LITERAL_SHAPE = 1
_DIMENSIONS, _TUPLE_SHAPES = 3, 4


def without_origin(hlo: bytes) -> bytes:
    """Without its number in this process and its places in the text, which torch_xla would hash."""
    computation = _inside({_INSTRUCTIONS: functools.partial(without_fields, {_METADATA})})
    return rewritten({_COMPUTATIONS: computation}, without_fields({_MODULE_ID, _STACK_FRAMES}, hlo))


def resized(hlo: bytes, sizes: Mapping[int, int]) -> bytes | None:
    """With new sizes for old in every shape, or None if that would resize a constant array."""
    constants: list[bytes] = []

    def dimensions(packed: bytes) -> bytes:
        return pack(sizes.get(n, n) for n in unpack(packed))

    @functools.cache
    def shape(message: bytes) -> bytes:
        return rewritten({_DIMENSIONS: dimensions, _TUPLE_SHAPES: shape}, message)

    def of_constant(message: bytes) -> bytes:
        constants.append(message)
        return message

    program = _inside({_PARAMETERS: shape, _RESULT: shape})
    instruction = _inside({_SHAPE: shape, _LITERAL: _inside({_LITERAL_SHAPE: of_constant})})
    computation = _inside({_INSTRUCTIONS: instruction, _PROGRAM_SHAPE: program})
    result = rewritten({_COMPUTATIONS: computation, _PROGRAM_SHAPE: program}, hlo)
    return result if all(shape(message) == message for message in constants) else None


def _inside(changes: Mapping[int, Change]) -> Change:
    return functools.partial(rewritten, changes)
