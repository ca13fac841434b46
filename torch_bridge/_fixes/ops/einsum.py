"""`einsum`. torch_xla's one node stays, because sharding passes through it and not a reshape."""

import collections
import functools
from typing import Any

import jax.numpy as jnp
import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.jax_op import jax_op
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import dispatch_key, key_named
from torch_bridge._runtime.transforms import in_forward_mode, in_func_transform

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CAST = (torch.float32, torch.float16, torch.bfloat16)
_at_set_precision = jax_op(jnp.einsum)


def _example(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    x = x[3].detach().requires_grad_()
    (first,) = torch.autograd.grad(torch.einsum("i,i->", x, x), x, create_graph=True)
    return first, *torch.autograd.grad((first * x).sum(), x)


einsum = Fix(
    "einsum",
    "loses second-order gradients; does not conjugate complex ones; fails under `torch.func`; "
    "ignores `set_mat_mul_precision`; autocast rounds one that is no matrix product",
    dtypes=(torch.float32, torch.float64),
    example=_example,
)


@einsum.wrap(aten.einsum.default, key="AutocastXLA")
def _with_casts(
    stock: Kernel, equation: str, tensors: list[torch.Tensor], path: list[int] | None
) -> torch.Tensor:
    """The CPU's autocast leaves `einsum` alone, and casts only for the `bmm` that it may call."""
    if len(tensors) > 2:
        return passing_on(aten.einsum.default.decompose)(equation, tensors, path=path)
    if _is_matrix_product(equation, tensors):
        dtype = torch.get_autocast_dtype("xla")
        tensors = [x.to(dtype) if is_on_xla(x) and x.dtype in _CAST else x for x in tensors]
    elif len({x.dtype for x in tensors}) > 1:  # `mul` promotes them
        return passing_on(aten.einsum.default.decompose)(equation, tensors, path=path)
    with dispatch_key(key_named("AutocastXLA"), on=False):
        return stock(equation, tensors, path)


def _is_matrix_product(equation: str, tensors: list[torch.Tensor]) -> bool:
    """Whether a dimension that is summed is in both operands, and is broadcast in neither."""
    inputs, arrow, output = "".join(equation.split()).replace("...", ".").partition("->")
    kept = output if arrow else "."
    summed = collections.Counter[tuple[str, int]]()
    for term, tensor in zip(inputs.split(","), tensors, strict=False):
        before, _, after = term.partition(".")
        spare = range(len(before) + len(after) - tensor.ndim, 0)
        labels = [*((c, 0) for c in before), *((".", i) for i in spare), *((c, 0) for c in after)]
        sizes = dict(zip(labels, tensor.shape, strict=False))
        summed.update(label for label in sizes if label[0] not in kept and sizes[label] != 1)
    return 2 in summed.values()


@einsum.wrap(aten.einsum.default, key="AutogradXLA")
def _einsum(
    stock: Kernel, equation: str, tensors: list[torch.Tensor], path: list[int] | None
) -> torch.Tensor:
    if not all(type(tensor) in _PLAIN for tensor in tensors):  # torch_xla decomposes these itself
        return stock(equation, tensors, path)
    if (
        any(tensor.is_complex() for tensor in tensors)
        or in_func_transform()
        or in_forward_mode()
        or not (backward := _backward_equations(equation, *[tensor.shape for tensor in tensors]))
    ):
        return passing_on(aten.einsum.default.decompose)(equation, tensors, path=path)
    if xla.matmul_precision() != "default":
        return _at_set_precision(equation, *tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Einsum.apply(functools.partial(stock, equation, tensors, path), backward, *tensors)
    return stock(equation, tensors, path)


@functools.lru_cache(maxsize=2**12)
def _backward_equations(equation: str, *shapes: torch.Size) -> tuple[str, ...]:
    """For each operand, its gradient from the result's and the other operand.

    There are none if the equation broadcasts, takes a diagonal or sums one operand alone.
    """
    inputs, arrow, output = "".join(equation.split()).replace("...", ".").partition("->")
    terms = inputs.split(",")
    if not arrow:
        once = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
        output = "." * ("." in inputs) + "".join(once)
    if not len(terms) == len(shapes) <= 2:
        return ()
    if any(len(set(term)) < len(term) for term in (*terms, output)):
        return ()
    if any((inputs + output).count(label) < 2 for label in "".join((*terms, output))):
        return ()
    sizes: dict[str, torch.Size] = {}
    for term, shape in zip(terms, shapes, strict=True):
        start, spare = 0, len(shape) - len(term)
        if spare < -1 or (spare and "." not in term):
            return ()
        for label in term:
            stop = start + 1 + (spare if label == "." else 0)
            if sizes.setdefault(label, shape[start:stop]) != shape[start:stop]:
                return ()
            start = stop
    return tuple(
        f"{','.join([output, *terms[:i], *terms[i + 1 :]])}->{term}".replace(".", "...")
        for i, term in enumerate(terms)
    )


class _Einsum(torch.autograd.Function):
    """torch_xla's einsum, with gradients that are einsums too."""

    @staticmethod
    def forward(ctx: Any, compute: Kernel, equations: tuple[str, ...], *tensors: Any) -> Any:
        ctx.equations = equations
        ctx.save_for_backward(*tensors)
        return compute()

    @staticmethod
    def backward(ctx: Any, *grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        gradients = (
            torch.einsum(equation, *grad, *tensors[:i], *tensors[i + 1 :]) if needed[i] else None
            for i, equation in enumerate(ctx.equations)
        )
        return None, None, *gradients
