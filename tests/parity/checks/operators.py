"""Which of OpInfo's operators are compared, their samples, and how one is called."""

import math
import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..opinfo import OpInfo, op_db
from ..placement import Place, is_float_tensor, on_host, placed, tensors_in

SAMPLES = 3  # for each cell; other counts are multiples of it

# No single right answer: random, uninitialised, storage-bound, undefined in C++ (casts to integers,
# gcd at the minimum), or left to LAPACK and FFT libraries.
UNDEFINED = re.compile(
    r"rand|bernoulli|multinomial|normal$|normal\.|uniform|cauchy|exponential|geometric|dropout"
    r"|rrelu|fractional_max|empty|^resize|as_strided|^fft\.|stft|sparse|jiterator|_lowrank"
    r"|^linalg\.(?!vector_norm|cross|diagonal|vecdot|vander)|cholesky|^(lu|svd|qr|ormqr|geqrf)"
    r"|pinverse|triangular_solve|logdet|matrix_exp|^torch\.|^_(?!softmax|segment|log_softmax)"
    r"|multi_head_attention|max_unpool|hash_tensor|polynomial"
    r"|^(to|view|byte|char|short|int|long|chalf|gcd|lcm)$"
)
# Which of several equal elements these return is unspecified, so only values are compared.
VALUES_ONLY = {"topk", "median", "nanmedian", "kthvalue", "mode"}
# Whether these turn an infinity into NaN depends on the order of their sums, on the CPU too.
ACCUMULATING = re.compile(
    r"var_mean|std_mean|(batch|layer|group|instance)_norm|conv|interpolate|upsample"
)
# The second operand of these is a count, and a large one is undefined.
COUNTING = re.compile(r"shift|pow|ldexp")


class Call(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, sample: Any) -> "Call":
        return cls((sample.input, *sample.args), sample.kwargs)


def name_of(op: OpInfo) -> str:
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def operators(wanted: Callable[[OpInfo], Any]) -> dict[str, OpInfo]:
    return {name_of(op): op for op in op_db if wanted(op)}


def defined_operators(wanted: Callable[[OpInfo], Any]) -> dict[str, OpInfo]:
    """Those of `operators(wanted)` that have a single right answer."""
    return operators(lambda op: not UNDEFINED.search(name_of(op)) and wanted(op))


def supports(op: OpInfo, dtype: torch.dtype) -> bool:
    return dtype in op.supported_dtypes("cpu")


def takes_float32(op: OpInfo) -> bool:
    return supports(op, torch.float32)


def has_gradient(op: OpInfo) -> bool:
    return op.supports_autograd and takes_float32(op) and op.name not in VALUES_ONLY


def samples(op: OpInfo, dtype: torch.dtype, low: int = 3, high: int = 4096) -> list[Call]:
    """OpInfo's dense samples without dropout whose first tensor has `low` to `high` elements."""
    found = []
    for sample in op.sample_inputs("cpu", dtype, set_seed=False):
        sample.kwargs.pop("device", None)
        tensors = tensors_in(call := Call.of(sample))
        dense = all(tensor.layout == torch.strided for tensor in tensors)
        fits = tensors and dense and low <= tensors[0].numel() <= high
        if fits and not sample.kwargs.get("dropout_p"):
            found.append(call)
    return found


def some(items: list, count: int, rng: random.Random) -> list:
    return rng.sample(items, min(count, len(items)))


def results(op: OpInfo, call: Call, place: Place) -> list[Any]:
    return _comparable(op, _outputs(op, placed(call, place)))


def first_gradient(op: OpInfo, call: Call, place: Place) -> list[Any]:
    """The gradient of the sum of the first differentiable output, in the first float argument."""
    call = placed(call, place)
    inputs = next(filter(is_float_tensor, tree_leaves(call))).requires_grad_()
    output = next(o for o in _outputs(op, call) if getattr(o, "requires_grad", False))
    ones = place(torch.ones(output.shape).to(output.dtype))
    return _comparable(op, torch.autograd.grad(output, inputs, ones))


def _outputs(op: OpInfo, call: Call) -> list[Any]:
    args, kwargs = call
    if op.name == "tensor_split":  # its indices have to live on the CPU
        args = (args[0], *tree_map_only(torch.Tensor, torch.Tensor.cpu, args[1:]))
    outputs = tree_leaves(op(*args, **kwargs))
    return outputs[:1] if op.name in VALUES_ONLY else outputs


def _comparable(op: OpInfo, outputs: Any) -> list[Any]:
    outputs = on_host(outputs)
    if ACCUMULATING.search(op.name):
        return [o.masked_fill(o.isinf(), math.nan) if o.is_floating_point() else o for o in outputs]
    return outputs
