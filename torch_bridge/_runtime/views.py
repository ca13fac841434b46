"""How a view was taken, from the record that functionalization keeps in order to replay it.

Autograd's record would miss `detach`, `.data`, `t_` and all that happens under `inference_mode`.
"""

import contextlib
import copy
import copyreg
import operator
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch._C import _functionalization

from torch_bridge._runtime.dispatcher import (
    from_functional,
    is_functional,
    is_functional_base,
    to_functional,
)
from torch_bridge._runtime.mutation import memory_of


class Step(NamedTuple):
    """One view op. `name` has its overload too, and `output` picks one of several results."""

    name: str
    arguments: tuple[Any, ...]
    output: int | None = None


class _Names(dict[type, str]):
    def __missing__(self, kind: type) -> str:
        # An op in place, such as `t_`, has the effect of its plain form.
        name = kind.__name__.removesuffix("_ViewMeta").replace("__", "_").removesuffix("_")
        return self.setdefault(kind, name)


_names = _Names()
_WITH_SEVERAL_RESULTS = {"split_Tensor", "split_with_sizes", "unbind_int"}
unseen_by_subclasses = torch._C.DisableTorchFunction
AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
LAYER_NODES = [
    getattr(torch._C._functions, f"{op}Backward0")
    for op in ("Convolution", "Mul", "NativeBatchNorm", "NativeGroupNorm", "NativeLayerNorm")
]
has_hooks = operator.attrgetter("_backward_hooks")


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keep the block from `torch.jit.trace`, under which a size is a tensor."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def holds_xla_data(x: torch.Tensor) -> bool:
    """False for stand-ins, and for wrappers of other tensors. No subclass or mode sees us ask."""
    with unseen_by_subclasses():
        return is_functional(x) and x.is_xla and type(from_functional(x)) is torch.Tensor  # type: ignore[attr-defined]


def is_view(x: torch.Tensor) -> bool:
    """Whether functionalization has taken `x` from another tensor, on whatever device."""
    return is_functional(x) and not is_functional_base(x)


def step_names(view: torch.Tensor) -> list[str]:
    """The ops that lead to `view` from the whole of its storage."""
    return [_names[type(record)] for record in _functionalization.get_view_meta_sequence(view)]


def steps_of(view: torch.Tensor, count: int, *, among: Container[str]) -> tuple[Step, ...]:
    """Those of the ops that are `among` some names, on a storage of `count` elements.

    Name no op that takes a second tensor, nor `resize_`: reading their records reads freed memory.
    """
    records = _functionalization.get_view_meta_sequence(view)
    return tuple(_step(name, r, count) for r in records if (name := _names[type(r)]) in among)


def _step(name: str, record: Any, count: int) -> Step:
    if name == "_unsafe_view":  # this record would give freed memory too, so we run it
        with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            line = torch.empty(count, device="meta")
            return Step(
                "view", (_functionalization.apply_view_meta_sequence(line, [record]).shape,)
            )
    fields: list[Any] = [tuple(x) if type(x) is list else x for x in record.as_tuple()]
    if name in _WITH_SEVERAL_RESULTS:
        return Step(name, tuple(fields[4:]), fields[1])
    return Step(name, tuple(fields[3:]))


def whole_base(view: torch.Tensor) -> torch.Tensor | None:
    """Autograd's base of `view`, if that is the whole of its storage as it was first made."""
    base = view._base
    is_whole = base is not None and is_functional(base) and is_functional_base(base)
    return base if is_whole and memory_of(base) == memory_of(view) else None  # type: ignore[arg-type]


def whole_storage(view: torch.Tensor) -> torch.Tensor:
    """A new alias of all the storage of `view`, outside autograd, and cast to its dtype."""
    alias = to_functional(from_functional(view))
    if not torch._functionalize_has_data_mutation(view):  # type: ignore[attr-defined]
        # A tensor takes its value from its storage only if their counts of writes differ.
        torch._functionalize_commit_update(alias)
        torch._sync(alias)
    torch._functionalize_unsafe_set(alias, view)
    torch._sync(alias)
    return alias


def commit_write(x: torch.Tensor) -> None:
    """Pass on to the aliases of `x` what a kernel has written to it beneath functionalization."""
    torch._functionalize_commit_update(x)
    torch._sync(x)


def rebuilt(x: torch.Tensor) -> torch.Tensor:
    """What `copy.copy` gives for an object that has no `__copy__`."""
    reduce = copyreg.dispatch_table.get(type(x))
    recipe = x.__reduce_ex__(4) if reduce is None else reduce(x)
    return x if isinstance(recipe, str) else copy._reconstruct(x, None, *recipe)  # type: ignore[attr-defined]
