"""`call_stablehlo`: a ready-made StableHLO module as a function of XLA tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

import stablehlo
from torch_bridge._graph import dtypes
from torch_bridge._graph.jax_op import jax_op


def call_stablehlo(module: str | bytes, *tensors: torch.Tensor) -> Any:
    """Run `@main` of `module`, StableHLO text or a portable artifact, inside the lazy graph.

    The module and the tensors are checked first. A module has no derivative, so backward raises.

    Args:
        module: The text, or the bytes of the artifact.
        *tensors: An XLA tensor for each parameter of `@main`.

    Returns:
        A tensor, or a tuple if `@main` has several results.

    >>> import torch_xla
    >>> module = stablehlo.export("nan_to_num", jax.ShapeDtypeStruct((2,), "float16"), nan=7.0)
    >>> x = torch.tensor([torch.nan, torch.inf], dtype=torch.float16, device=torch_xla.device())
    >>> call_stablehlo(module, x).tolist()
    [7.0, 65504.0]
    """
    if isinstance(module, bytes):  # a compiled graph can hold a str, but not bytes
        return _call(module.decode("latin-1"), True, tensors)
    return _call(module, False, tensors)


@torch.compiler.allow_in_graph
def _call(module: str, binary: bool, tensors: Sequence[torch.Tensor]) -> Any:
    inputs, op = _loaded(module.encode("latin-1") if binary else module)
    _check_fit(inputs, tensors)
    results = op(*tensors)
    return results[0] if len(results) == 1 else results


@functools.lru_cache(maxsize=256)
def _loaded(source: str | bytes) -> tuple[Sequence[jax.ShapeDtypeStruct], Callable[..., Any]]:
    module = stablehlo.load(source)
    if not (module.inputs and module.outputs):
        raise ValueError("call_stablehlo needs an @main with at least one argument and one result")

    def call_stablehlo(*arrays: jax.Array) -> Any:
        # Under XLA_USE_BF16 the device holds another dtype than the tensor declares.
        return module.inline(
            *(x.astype(s.dtype) for x, s in zip(arrays, module.inputs, strict=True))
        )

    return module.inputs, jax_op(call_stablehlo)


def _check_fit(inputs: Sequence[jax.ShapeDtypeStruct], tensors: Sequence[torch.Tensor]) -> None:
    wanted = [f"{spec.dtype}{list(spec.shape)}" for spec in inputs]
    if len(tensors) != len(inputs):
        raise TypeError(f"the module takes ({', '.join(wanted)}), but got {len(tensors)} arguments")
    for position, (spec, tensor) in enumerate(zip(inputs, tensors, strict=True)):
        expected = f"the module takes {wanted[position]} as argument {position}"
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{expected}, but got {type(tensor).__name__}, which is no tensor")
        dtype = dtypes.from_torch(tensor.dtype)
        if (dtype, tensor.shape) != (spec.dtype, spec.shape):
            raise ValueError(f"{expected}, but got {dtype}{list(tensor.shape)}")
