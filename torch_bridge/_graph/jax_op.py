"""`jax_op`: any JAX function as a differentiable, compilable function of XLA tensors."""

import dataclasses
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import ArrayLike

from torch_bridge._graph import dtypes
from torch_bridge._graph.scalars import scalar_dtype, scalar_on_device
from torch_bridge._graph.splice import Bound, Operand, Splice, as_torch_sees_it, is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.transforms import in_func_transform

# A compiled graph can hold only plain values, so it names functions and calls by number.
_numbers = itertools.count()
_functions: weakref.WeakValueDictionary[int, "_Function"] = weakref.WeakValueDictionary()
_calls: weakref.WeakValueDictionary[int, "_Call"] = weakref.WeakValueDictionary()
_calls_in_compiled_graphs: set["_Call"] = set()


def jax_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make the JAX function `fn` a function of XLA tensors, inside torch_xla's lazy graph.

    Nothing is executed or copied to the host. The result supports autograd, to any order,
    `torch.func` and `torch.compile(backend="openxla")`. `fn` is traced once per signature, with
    64-bit types on.

    Arguments and results may be nested in tuples, lists and dicts. Tensors reach `fn` as arrays.
    Python floats are traced too, so a new value does not recompile, unless `fn` branches on them.
    Everything else is a constant, ints included, unless the parameter is annotated `ArrayLike`.
    Products follow `torch_xla.backends.set_mat_mul_precision`, unless they name a precision.

    On a TPU, make no JAX array outside `fn`: JAX would take the chip from torch_xla. Let `fn` close
    over NumPy arrays.

    Args:
        fn: A pure function of JAX arrays.

    Returns:
        The function of XLA tensors.

    >>> import torch_xla
    >>> scaled_sum = jax_op(lambda x, scale: jnp.sum(x) * scale)
    >>> scaled_sum(torch.ones(3, device=torch_xla.device()), 0.5).item()
    1.5
    """
    if not callable(fn):
        raise TypeError(f"jax_op takes a JAX function, got {fn!r}")
    if "torch_xla" in sys.modules:
        xla.require_free_chip()
    function = _Function(fn)

    def op(*args: Any, **kwargs: Any) -> Any:
        return _apply(function.number, args, kwargs)

    # Not `functools.wraps`: torch.compile would take a wrapper of JAX's for JAX's own code.
    op.__name__, op.__doc__ = function.name, fn.__doc__
    return op


class _Function:
    """A user's function, and its calls by signature."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.name = fn, getattr(fn, "__name__", "jax_op").strip("<>")
        self.array_like = _array_like_parameters(fn)
        self.call_for = functools.lru_cache(maxsize=2**16)(self._trace)
        self.number = next(_numbers)
        _functions[self.number] = self

    def _trace(self, bound: Bound, operands: tuple[Operand, ...]) -> "_Call | None":
        try:
            return _Call(self.name, bound, operands)
        except jax.errors.JAXTypeError:
            if not any(operand.weak for operand in operands):
                raise
            return None  # the function needs the value of a scalar


@dataclasses.dataclass(frozen=True)
class _OfLeaves:
    """A user's function, as one of the leaves of its arguments."""

    fn: Callable[..., Any] = dataclasses.field(compare=False)  # it may have no hash
    number: int
    tree: Any

    def __call__(self, *leaves: Any) -> Any:
        args, kwargs = self.tree.unflatten(leaves)
        return self.fn(*args, **kwargs)


class _Call:
    """A JAX function of tensors and then scalars, for operands of given shapes and dtypes."""

    def __init__(self, name: str, fn: Callable[..., Any], operands: tuple[Operand, ...]) -> None:
        self.name, self.fn, self.operands = name, fn, operands
        outputs = as_torch_sees_it(fn, operands).outputs
        self.results = jax.tree.leaves(outputs)
        self.tree: Any = jax.tree.structure(outputs)
        self.splices: dict[tuple[tuple[Operand, ...], str], Splice] = {}
        self.pullbacks: dict[tuple[int, ...], _Call] = {}
        self.pushforwards: dict[tuple[int, ...], _Call] = {}
        self.batches: dict[tuple[int, tuple[int | None, ...]], _Call] = {}
        self.inexact = [
            i for i, r in enumerate(self.results) if jnp.issubdtype(r.dtype, jnp.inexact)
        ]
        self.number = next(_numbers)
        _calls[self.number] = self

    def pullback(self, wanted: tuple[int, ...]) -> "_Call":
        """The call from (cotangents of inexact results, *operands) to the wanted gradients."""
        if wanted not in self.pullbacks:
            fn, inexact = self.fn, self.inexact

            def gradients(*arrays: jax.Array) -> list[jax.Array]:
                cotangents, inputs = arrays[: len(inexact)], list(arrays[len(inexact) :])
                varying = _varying(fn, inputs, wanted, inexact)
                # torch's complex gradient is the conjugate of JAX's.
                _, vjp = jax.vjp(varying, *(inputs[i] for i in wanted))
                return [jnp.conj(g) for g in vjp([jnp.conj(c) for c in cotangents])]

            results = (self.results[i] for i in inexact)
            cotangents = (Operand(r.shape, dtypes.to_torch(r.dtype), r.dtype) for r in results)
            operands = (*cotangents, *self.operands)
            self.pullbacks[wanted] = _Call(f"{self.name}_backward", gradients, operands)
        return self.pullbacks[wanted]

    def pushforward(self, moved: tuple[int, ...]) -> "_Call":
        """The call from (tangents of the moved operands, *operands) to those of inexact results."""
        if moved not in self.pushforwards:
            fn, inexact = self.fn, self.inexact

            def derivatives(*arrays: jax.Array) -> list[jax.Array]:
                tangents, inputs = arrays[: len(moved)], list(arrays[len(moved) :])
                primals = tuple(inputs[i] for i in moved)
                tangents = tuple(t.astype(x.dtype) for t, x in zip(tangents, primals, strict=True))
                return jax.jvp(_varying(fn, inputs, moved, inexact), primals, tangents)[1]

            operands = (*(self.operands[i] for i in moved), *self.operands)
            self.pushforwards[moved] = _Call(f"{self.name}_jvp", derivatives, operands)
        return self.pushforwards[moved]

    def batched(self, size: int, dims: tuple[int | None, ...]) -> "_Call":
        """The call for tensors with a batch of `size` along `dims`. It leads in each result."""
        if (size, dims) not in self.batches:
            axes = (*dims, *[None] * (len(self.operands) - len(dims)))
            operands = tuple(
                o if axis is None else o._replace(shape=(*o.shape[:axis], size, *o.shape[axis:]))
                for o, axis in zip(self.operands, axes, strict=True)
            )
            self.batches[size, dims] = _Call(self.name, jax.vmap(self.fn, axes), operands)
        return self.batches[size, dims]


def _varying(
    fn: Callable[..., Any], inputs: list[jax.Array], slots: tuple[int, ...], kept: list[int]
) -> Callable[..., list[jax.Array]]:
    """`fn(*inputs)` as a function from the inputs in `slots` to the results that are `kept`."""

    def function(*primals: jax.Array) -> list[jax.Array]:
        varied = dict(zip(slots, primals, strict=True))
        results = jax.tree.leaves(fn(*(varied.get(i, x) for i, x in enumerate(inputs))))
        return [results[i] for i in kept]

    return function


@torch.compiler.allow_in_graph
def _apply(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = _functions[number]
    paths, tree = jax.tree.flatten_with_path((args, kwargs))
    leaves = [_normalized(leaf) for _, leaf in paths]
    tensor_slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = _on_one_device(function.name, [leaves[i] for i in tensor_slots])
    traced = [
        i
        for i, (path, _) in enumerate(paths)
        if type(leaves[i]) is float or (type(leaves[i]) is int and path[1] in function.array_like)
    ]
    for scalar_slots in (traced, []):
        slots = (*tensor_slots, *scalar_slots)
        scalars = [leaves[i] for i in scalar_slots]
        operands = (
            *(_declared(tuple(map(int, t.shape)), t.dtype, weak=False) for t in tensors),
            *(_declared((), scalar_dtype(s), weak=True) for s in scalars),
        )
        bound = Bound.of(_OfLeaves(function.fn, number, tree), leaves, slots)
        if call := function.call_for(bound, operands):
            break
    assert call is not None
    return call.tree.unflatten(_record(call, scalars, *tensors))


def _record(call: _Call, scalars: list[float], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    function = _Transformable if in_func_transform() else _Differentiable
    return function.apply(call, scalars, *tensors)


def _save(ctx: Any, call: _Call, scalars: list[float], *tensors: torch.Tensor) -> None:
    ctx.call, ctx.scalars = call, scalars
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)  # a tangent of 0 times an infinite derivative is NaN


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, scalars: list[float], *tensors: torch.Tensor) -> Any:
        _save(ctx, call, scalars, *tensors)
        return tuple(torch.ops.xla_ops.call(call.number, tensors, scalars))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = tuple(i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        pullback = ctx.call.pullback(wanted)
        inexact = [
            tensors[0].new_zeros(o.shape, dtype=o.dtype) if (c := cotangents[i]) is None else c
            for i, o in zip(ctx.call.inexact, pullback.operands, strict=False)
        ]
        found = _record(pullback, ctx.scalars, *inexact, *tensors)
        gradients = dict(zip(wanted, found, strict=True))
        return None, None, *(gradients.get(i) for i in range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, derivatives = ctx.call, {}
        moved = {i: tangent for i, tangent in enumerate(tangents[2:]) if tangent is not None}
        if call.inexact:
            pushforward = call.pushforward(tuple(moved))
            found = _record(pushforward, ctx.scalars, *moved.values(), *ctx.saved_tensors)
            derivatives = dict(zip(call.inexact, found, strict=True))
        return tuple(derivatives.get(i) for i in range(len(call.results)))


class _Transformable(_Differentiable):
    """The form that torch.func needs. torch inspects its signature on every call, which is slow."""

    @staticmethod
    def forward(call: _Call, scalars: list[float], *tensors: torch.Tensor) -> Any:  # type: ignore[override]
        return tuple(torch.ops.xla_ops.call(call.number, tensors, scalars))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, *inputs)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
        call, *operands = args
        return _record(call.batched(info.batch_size, in_dims[2:]), *operands), 0


torch.library.define(
    "xla_ops::call", "(int number, Tensor[] tensors, Scalar[] scalars) -> Tensor[]"
)


@torch.library.impl("xla_ops::call", "XLA")
def _run(number: int, tensors: list[torch.Tensor], scalars: list[float]) -> list[torch.Tensor]:
    call = _calls[number]
    operands = (
        *map(Operand.of_tensor, tensors),
        *(Operand.of_scalar(scalar_dtype(scalar), weak=True) for scalar in scalars),
    )
    precision = xla.matmul_precision()
    if (operands, precision) not in call.splices:
        fn = (
            call.fn
            if precision == "default"
            else functools.partial(_at_precision, precision, call.fn)
        )
        call.splices[operands, precision] = Splice(call.name, fn, operands)
    uploaded = [
        scalar_on_device(scalar, scalar_dtype(scalar), tensors[0].device, (call.name, slot))
        for slot, scalar in enumerate(scalars)
    ]
    return call.splices[operands, precision].call([*tensors, *uploaded])


def _at_precision(precision: str, fn: Callable[..., Any], *arrays: jax.Array) -> Any:
    with jax.default_matmul_precision(precision):
        return fn(*arrays)


@torch.library.register_fake("xla_ops::call")
def _shapes(number: int, tensors: list[torch.Tensor], scalars: list[float]) -> list[torch.Tensor]:
    call = _calls[number]
    _calls_in_compiled_graphs.add(call)
    return [tensors[0].new_empty(r.shape, dtype=dtypes.to_torch(r.dtype)) for r in call.results]


def _declared(shape: tuple[int, ...], dtype: torch.dtype, *, weak: bool) -> Operand:
    return Operand(shape, dtype, dtypes.from_torch(dtype), weak)


def _normalized(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | jax.Array) and leaf.ndim:
        raise TypeError(
            f"got a {type(leaf).__name__} of shape {leaf.shape}; pass arrays as tensors on the XLA "
            "device, with `torch.as_tensor(array, device=torch_xla.device())`"
        )
    return leaf.item() if isinstance(leaf, np.generic | np.ndarray | jax.Array) else leaf


def _on_one_device(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """As in torch's own ops, a 0-d CPU tensor may join tensors on the device."""
    xla.torch_xla()
    device = next((tensor.device for tensor in tensors if is_on_xla(tensor)), None)
    for tensor in tensors:
        if tensor.device != device and (device is None or tensor.ndim):
            raise RuntimeError(
                f"{name} takes tensors on the XLA device, but got one on {tensor.device}. "
                "Move it with `.to(torch_xla.device())`."
            )
    if device is None:
        raise TypeError(f"{name} needs at least one tensor on the XLA device, but got no tensor")
    return [tensor if is_on_xla(tensor) else tensor.to(device) for tensor in tensors]


def _array_like_parameters(fn: Callable[..., Any]) -> set[Any]:
    """The keys, by position and by name, of the parameters that are annotated `ArrayLike`."""
    keys: set[Any] = set()
    for position, (name, parameter) in enumerate(inspect.signature(fn).parameters.items()):
        if parameter.annotation in (ArrayLike, ArrayLike | None):
            keys |= {jax.tree_util.SequenceKey(position), jax.tree_util.DictKey(name)}
    return keys
