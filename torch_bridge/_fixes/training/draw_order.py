"""Making the device's draws one sequence, which only a draw advances.

torch_xla has two seeds: one that each draw advances, and one that a step starts from, which each
`sync()` advances whether or not anything was drawn. We keep the second equal to the first.
"""

from types import FunctionType
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, targets, xla


def _repeats(x: torch.Tensor, first: Kernel, second: Kernel) -> bool:
    """Whether two functions of `x` draw the same numbers from one seed."""
    if not is_on_xla(x):
        return True
    draws = []
    for draw in first, second:
        with xla.fork_rng({str(x.device): 5}):
            draws.append(draw(x).cpu())
    return torch.equal(*draws)


def _noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


def _noise_after_sync(x: torch.Tensor) -> torch.Tensor:
    xla.torch_xla().sync()
    return _noise(x)


sync_seed = Fix(
    "sync_seed",
    "a `sync()` changes the draws after it, so a resumed run draws other numbers",
    dtypes=(torch.float32,),
    example=lambda x: _repeats(x, _noise, _noise_after_sync),
)


@sync_seed.wrap(targets.STEP_MARKER)
def _step(stock: Kernel, device: str = "", *args: Any, **kwargs: Any) -> None:
    seed = state.device_seed(device)
    stock(device, *args, **kwargs)
    state.seed_devices(seed, [device])


def _compiled_example(x: torch.Tensor) -> bool:
    fresh = FunctionType(_noise.__code__.replace(), globals())  # compiled code is cached
    compiled = torch.compile(fresh, backend="openxla")
    return _repeats(x, compiled, compiled)


compiled_seed = Fix(
    "compiled_seed",
    "a compiled function's first call does not follow the seed, and later calls can repeat the "
    "draws before them",
    dtypes=(torch.float32,),
    example=_compiled_example,
)


@compiled_seed.wrap(targets.SPLIT_COMPILED, targets.TRACE_COMPILED)
def _tracing(stock: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Tracing runs the function, and throws its draws away."""
    with xla.fork_rng():
        return stock(*args, **kwargs)


@compiled_seed.wrap(targets.RUN_ON_ZEROS)
def _finding_shapes(stock: Kernel, mode: Any, op: Any, operands: Any, *rest: Any) -> Any:
    """torch runs an op that has no rule for its shapes, such as a Gamma draw, on real zeros."""
    if not any(isinstance(x, torch.Tensor) and x.device.type == "xla" for x in operands):
        return stock(mode, op, operands, *rest)
    with xla.fork_rng():
        return stock(mode, op, operands, *rest)


@compiled_seed.wrap(targets.SEED_OPERAND)
def _seed_for_call(stock: Kernel, device: str) -> torch.Tensor:
    state.restart_draws(device)
    return stock(device)


def _shuffle(x: torch.Tensor) -> torch.Tensor:
    return torch.randperm(24, device=x.device)


# Rules are ordered by name, so this one also serves the fix "randperm", which narrows its result.
permutation_seed = Fix(
    "permutation_seed",
    "`randperm` ignores the seed, and is drawn again each time that it is read",
    dtypes=(torch.float32,),
    example=lambda x: _repeats(x, _shuffle, _shuffle),
)


@permutation_seed.wrap(aten.randperm.default)
def _randperm(
    stock: Kernel, n: int, dtype: Any, layout: Any, device: Any, pin_memory: bool | None
) -> torch.Tensor:
    """Sorts random keys, which are wide enough that ties hardly ever bias the order."""
    is_long = dtype == torch.int64 or not isinstance(dtype, torch.dtype)  # the default is a number
    if n < 2 or not is_long or layout not in (None, torch.strided) or pin_memory:
        return stock(n, dtype, layout, device, pin_memory)
    keys = torch.empty(n, dtype=torch.int64, device=device)
    bound = 2**62 if xla.element_type_reader()(keys) == "s64" else 2**31 - 1
    return keys.random_(0, bound).sort(stable=True).indices
