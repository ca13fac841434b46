"""Run `doctor`'s checks, and `compare`, on the CPU plugin with a v5e's errors put in.

python -m tests.tpu.rough_chip [--all-dtypes] [NAME ...]
"""

import argparse
import re
import sys

from .pretence import pretend  # isort: skip (first, as it sets XLA's flags)

import torch
from torch.utils._pytree import tree_map_only

import torch_bridge
from stablehlo import _jax_internals
from torch_bridge._cli.checks import attempt, dtypes_of, subjects
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.stacks import Height

aten = torch.ops.aten
# The largest errors in float32, in units in the last place, from JAX's table of accuracy.
ULPS = {"log": 4030, "exponential_minus_one": 1772, "tanh": 1365, "exponential": 116}
IN_TORCH = {"log": "log", "exponential_minus_one": "expm1", "tanh": "tanh", "exponential": "exp"}
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution_overrideable)
CALL = re.compile(rf"%(\w+) = stablehlo\.({'|'.join(ULPS)}) (%[\w#]+) : (tensor<(?:\d+x)*f32>)")


def factor(function):
    return 1 + ULPS[function] * 2.0**-23


def roughen_modules():
    """In our modules, after the special functions have been expanded into these."""

    def rough(match):
        name, function, operand, kind = match.groups()
        return (
            f"%exact_{name} = stablehlo.{function} {operand} : {kind}\n"
            f"%factor_{name} = stablehlo.constant dense<{factor(function):.9f}> : {kind}\n"
            f"%{name} = stablehlo.multiply %exact_{name}, %factor_{name} : {kind}"
        )

    expand = _jax_internals._in_old_ops
    _jax_internals._in_old_ops = lambda text: CALL.sub(rough, expand(text))


def rough_kernels():
    """In torch_xla's own ops. Products round their operands to bfloat16."""
    factors = {getattr(aten, in_torch).default: factor(name) for name, in_torch in IN_TORCH.items()}

    def rounded(x):
        return (x * (1 + 2.0**-8)) if x.dtype == torch.float32 else x

    def rough(op, stock, x, *values):
        if op in factors:
            return stock(x) * factors[op] if x.dtype == torch.float32 else stock(x)
        return stock(*tree_map_only(torch.Tensor, rounded, (x, *values)))

    return ruled([*factors, *(op.default for op in PRODUCTS)], "XLA", rough, Height.BENEATH_FIXES)


def alarms(names, every_dtype):
    for name in names or subjects():
        subject = subjects()[name]
        dtypes = dtypes_of(subject) if every_dtype else {torch.float32} & {*subject.dtypes}
        for dtype in dtypes:
            is_the_plugins = dtype == torch.float16 and name in ("addmm", "convolution", "matmul")
            if not is_the_plugins and (fault := attempt(subject.example, dtype).fault):
                yield f"{name}, {dtype}: {fault}"
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.LogSoftmax(1))
    if not (report := torch_bridge.Comparison(backward=True).compare(model, torch.randn(4, 8))):
        yield f"compare: {report}"


def blind_spots():
    """The errors must really be there, and a wrong NaN or integer must still count."""
    x = torch.tensor([[3.0]]).to("xla")
    for name, result, exact in [
        ("our log", x.logaddexp(x) - 3, 0.693147),
        ("torch_xla's log", x.log(), 1.098612),
        ("a product", x @ x, 9),
    ]:
        if abs(result.item() / exact - 1) < 4e-4:
            yield f"{name} has no error"
    wrong = {
        torch.float32: lambda x: x.nan_to_num(0, torch.inf, -torch.inf) if x.is_xla else x,
        torch.int64: lambda x: x[2] + x.is_xla,
    }
    yield from (
        f"a wrong {d} passes" for d, example in wrong.items() if not attempt(example, d).fault
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only these fixes or programs")
    parser.add_argument("--all-dtypes", action="store_true", help="`doctor`'s, not only float32")
    options = parser.parse_args()
    pretend()
    roughen_modules()
    with rough_kernels(), torch_bridge.enabled():
        found = [*alarms(options.names, options.all_dtypes), *blind_spots()]
    print(*found, f"{len(found)} problems", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
