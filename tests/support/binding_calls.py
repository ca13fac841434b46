"""A call that the CPU accepts, for each bound op, made from the op's schema."""

import functools
import itertools

import torch

from torch_bridge._dispatch import schema

# For the parameters that have no default, by name.
OPTIONS = {
    **dict.fromkeys(["dim", "mode"], 0),
    **dict.fromkeys(["k", "groups", "group", "upscale_factor", "reduction"], 1),
    **dict.fromkeys(["N", "C", "HxW", "last_dim_size"], 2),
    **dict.fromkeys(["normalization", "interpolation_mode", "padding_mode", "dimension"], 0),
    **dict.fromkeys(["n", "decimals", "size", "step"], 1),
    "ignore_index": -100,
    "eps": 1e-5,
    "training": True,
    "momentum": 0.1,
}
# The shapes of the tensors, where they cannot all be 2s, or have over two ranks between them.
SHAPES = {
    "addmv": [[2], [2, 2], [2]],
    "addbmm": [[2, 2], [2, 2, 2], [2, 2, 2]],
    "as_strided_scatter": [[2, 2], [1, 1]],
    "col2im": [[1, 9]],
    "conv_tbc": [[2, 2, 2], [2, 2, 2], [2]],
    "grid_sampler_3d": [[2] * 5, [2, 2, 2, 2, 3]],
    "linalg_cross": [[3], [3]],
}
# A library's kernel may crash on a call that does not fit, so none is guessed. Lists are shapes.
LIBRARY_CALLS = {
    "torchvision::deform_conv2d": (
        *([1, 2, 2, 2], [2, 2, 1, 1], [1, 2, 2, 2], [1, 1, 2, 2], [2]),
        *(1, 1, 0, 0, 1, 1, 1, 1, True),
    ),
    "torchvision::nms": ([2, 4], [2], 0.5),
    "torchvision::roi_align": ([2, 2, 2, 2], [2, 5], 1.0, 2, 2, -1, False),
    "torchvision::roi_pool": ([2, 2, 2, 2], [2, 5], 1.0, 2, 2),
}
REDUCTIONS = ["sum", "mean", "add"]


def checked_ops(fixes):
    """The forward ops whose arguments go to the CPU check."""
    bindings = [b for fix in fixes.values() for b in fix.bindings]
    return [
        b.op for b in bindings if b.kind in ("lower", "compose") and "backward" not in str(b.op)
    ]


@functools.cache
def call_of(op):
    """The first of some simple calls that the CPU takes."""
    if op.namespace != "aten":
        return [torch.ones(v) if type(v) is list else v for v in LIBRARY_CALLS[op.name()]]
    parameters = op._schema.arguments
    for rank, others, dtype, length, reduce in itertools.product(
        (2, 3, 4, 1, 5),
        (None, 1),
        (torch.float32, torch.int32, torch.complex64),
        (2, 1, 3, 4, 6),
        REDUCTIONS,
    ):
        values, ranks = [], itertools.chain([rank], itertools.repeat(others or rank))
        for parameter in parameters:
            values.append(_value(op, parameter, ranks, dtype, length, reduce))
        shapes = iter(SHAPES.get(op.overloadpacket.__name__, ()))
        values = [
            v.new_ones(s) if torch.is_tensor(v) and (s := next(shapes, 0)) else v for v in values
        ]
        try:
            schema.by_position(op, op)(*[v.clone() if torch.is_tensor(v) else v for v in values])
        except Exception:
            continue
        return values
    raise AssertionError(f"found no call of {op._schema}; add to OPTIONS")


def _value(op, parameter, ranks, dtype, length, reduce):
    name, kind = parameter.name, str(parameter.real_type)
    if kind in ("Tensor", "Optional[Tensor]"):
        if name in ("index", "indices", "offsets") or (name == "target" and "nll" in str(op)):
            rank = 3 if "nll_loss2d" in str(op) else next(ranks)
            return torch.zeros([2] * rank, dtype=torch.int64)
        if name == "pivots":
            return torch.ones([2] * (next(ranks) - 1), dtype=torch.int32)
        if name == "value":
            return torch.ones((), dtype=dtype)
        if name == "sorter":
            return None
        is_vector = name in ("bias", "running_mean", "running_var")
        is_vector |= name == "weight" and "batch_norm" in str(op)
        shape = [2] * (1 if is_vector else next(ranks))
        return torch.ones(shape, dtype=torch.bool if name in ("condition", "mask") else dtype)
    if "number" in kind and (not parameter.has_default_value() or name in ("min", "max")):
        return 1
    if parameter.has_default_value():
        return parameter.default_value
    if "List[" in kind:
        filler = {"output_padding": 0, "dim": 0, "dims": 0, "normalized_shape": 2}.get(name, 1)
        return [filler] * length
    if name == "reduce":
        return reduce
    if name in OPTIONS:
        return OPTIONS[name]
    return {"bool": False, "float": 2.0, "ScalarType": torch.float32}.get(kind)
