"""What a module holds, in the form that torch_xla loads, once dead code is gone."""

import math
import re

from jaxlib.mlir import ir, passmanager

from stablehlo import _jax_internals as mlir

NOT_COMPUTATION = re.compile(r"func\.|builtin\.|stablehlo\.(return|constant)$")


def live_operations(text):
    with mlir._parsed(mlir._in_old_ops(text)) as module:
        while unused := [op for op in mlir._operations(module) if _is_unused(op)]:
            for op in reversed(unused):  # inner ops first
                op.erase()
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        yield from (op for op in mlir._operations(module) if not NOT_COMPUTATION.match(op.name))


def _is_unused(op):
    return len(op.results) and not any(next(iter(result.uses), None) for result in op.results)


def ops_and_dtypes(text):
    """Pairs such as ("add", "f32"), for the dtype of each operand and result."""
    pairs = set()
    for op in live_operations(text):
        name = op.name.removeprefix("stablehlo.")
        if name == "custom_call":
            name += ":" + ir.StringAttr(op.attributes["call_target_name"]).value
        elif name == "reduce_window" and len(op.results) > 1:
            name += ":tuple"
        pairs |= {(name, str(value.type.element_type)) for value in (*op.operands, *op.results)}
    return pairs


def moved_one_by_one(text):
    """The elements that are gathered or scattered other than in runs. A loop counts once."""
    total = 0
    for op in live_operations(text):
        if op.name == "stablehlo.gather":
            if list(ir.DenseI64ArrayAttr(op.attributes["slice_sizes"]))[-1] == 1:
                total += math.prod(op.result.type.shape)
        elif op.name == "stablehlo.scatter":
            numbers = str(op.attributes["scatter_dimension_numbers"])
            lists = re.findall(r"(?:inserted_window|input_batching)_dims = \[(.*?)\]", numbers)
            if str(op.operands[0].type.rank - 1) in ", ".join(lists).split(", "):
                total += math.prod(op.operands[-1].type.shape)
    return total
