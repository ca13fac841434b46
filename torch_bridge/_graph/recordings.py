"""What a torch function traces, recorded once and then added to the graph as one node.

Its gradient is a second node. That one repeats the forward ops, which XLA merges with the first's.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge._graph.markers import device_locks
from torch_bridge._graph.scalars import scalar_on_device
from torch_bridge._runtime import recording, xla
from torch_bridge._runtime.dispatcher import never_compile, unseen

Tensors = Sequence[Any]  # None stands for an optional one
Function = Callable[..., torch.Tensor]


def can_record() -> bool:
    """Eager mode and the search for anomalies would read a stand-in."""
    reads = xla.is_eager() or torch.is_anomaly_enabled()
    return not (reads or recording.is_in_mode() or recording.annotates_ops())


def record(name: str, fn: Function, examples: Tensors) -> "Recording | None":
    """`fn`, for tensors like `examples`. It must draw nothing, read nothing and write nothing.

    Ask `can_record` first. This gives None if `fn` cannot be recorded, as when it raises.
    """
    device = xla.device_named("")  # that of a stand-in
    if not all(x is None or (_form_of(x) and x.device == device) for x in examples):
        return None
    with device_locks[device.index], unseen(), torch.autograd.set_multithreading_enabled(False):
        try:
            return Recording(name, fn, examples)
        except BaseException as error:
            _drop_stand_ins(error)
            if not isinstance(error, Exception):
                raise
            return None


def _drop_stand_ins(error: BaseException | None) -> None:
    """The next `sync()` would try to compute whatever a traceback holds."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _form_of(x: torch.Tensor) -> tuple[torch.dtype, str] | None:
    """The dtype of a plain XLA tensor, and what the device holds for it."""
    return (x.dtype, xla.element_type_reader()(x)) if recording.is_plain(x) else None


class Recording:
    """Its operands are the tensors, then the cotangent, then the numbers that `fn` uploaded."""

    def __init__(self, name: str, fn: Function, examples: Tensors) -> None:
        self.name, self.fn, self._count = name, fn, len(examples)
        given = {i: x for i, x in enumerate(examples) if x is not None}
        self.wanted = [i for i, x in given.items() if x.requires_grad and torch.is_grad_enabled()]
        self._likes = {i: (x.shape, x.dtype) for i, x in given.items()}
        self._numbers: dict[int, tuple[Any, torch.dtype]] = {}  # by buffer
        inputs: Tensors = [x if x is None else _stand_in(x) for x in examples]
        wanted = [inputs[index].requires_grad_() for index in self.wanted]
        result = fn(*inputs)
        cotangent, self._form = _stand_in(result), _form_of(result)
        self._forward = self._load(name, [result], [*inputs, cotangent])
        if wanted:
            gradients = torch.autograd.grad(result, wanted, cotangent)
            self._backward = self._load(f"{name}_backward", gradients, [*inputs, cotangent])
            if list(map(_form_of, gradients)) != list(map(_form_of, wanted)):
                raise NotImplementedError("a node would give a gradient another dtype")
            self._is_saved = [index in self._backward[1] for index in range(self._count)]

    def _load(self, name: str, results: Tensors, stand_ins: Tensors) -> tuple[Any, list[int]]:
        """A call of the module, and which operands it takes."""
        hlo, parameters = recording.module_of(name, list(results), stand_ins)
        places = [p if isinstance(p, int) else self._place_of(p) for p in parameters]
        return xla.load(name, hlo), places

    def _place_of(self, number: torch.Tensor) -> int:
        buffer = xla.buffer_of(number)
        self._numbers[buffer] = recording.read_unhooked(number).item(), number.dtype
        return self._count + 1 + list(self._numbers).index(buffer)

    def __call__(self, *tensors: Any) -> torch.Tensor:
        return _apply(self, *tensors) if self.wanted else self.forward(tensors)[0]

    def forward(self, tensors: Tensors) -> tuple[torch.Tensor, list[torch.Tensor]]:
        numbers = [
            scalar_on_device(value, dtype, tensors[0].device, (self.name, slot))
            for slot, (value, dtype) in enumerate(self._numbers.values())
        ]
        return _run(*self._forward, (*tensors, None, *numbers))[0], numbers

    def to_save(self, tensors: Tensors) -> list[torch.Tensor | None]:
        """The program may write to the others, as to the input of a frozen layer."""
        return [
            x if is_saved else None for x, is_saved in zip(tensors, self._is_saved, strict=True)
        ]

    def gradients(self, cotangent: torch.Tensor, saved: Sequence[Any]) -> Sequence[torch.Tensor]:
        tensors, numbers = saved[: self._count], saved[self._count :]
        if torch.is_grad_enabled() or recording.is_in_mode() or _form_of(cotangent) != self._form:
            return self._gradients_by_parts(cotangent, tensors)
        return _run(*self._backward, (*tensors, cotangent, *numbers))

    def _gradients_by_parts(self, cotangent: torch.Tensor, saved: Sequence[Any]) -> Tensors:
        """Autograd and every mode see these ops, so they can be differentiated or batched."""
        is_differentiable = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("xla", enabled=False):
            # Each has an alias of its own, as one tensor may be several inputs or feed another.
            inputs: list[Any] = [x if x is None else x[...] for x in saved]
            for index, (shape, dtype) in self._likes.items():
                if inputs[index] is None:  # no gradient depends on it
                    inputs[index] = torch.zeros(
                        shape,
                        dtype=dtype,
                        device=cotangent.device,
                        requires_grad=index in self.wanted,
                    )
            result = self.fn(*inputs)
        wanted = [inputs[index] for index in self.wanted]
        gradients = torch.autograd.grad(result, wanted, cotangent, create_graph=is_differentiable)
        return [gradient.clone() for gradient in gradients]  # no views, as the node gives none


def _stand_in(like: torch.Tensor) -> torch.Tensor:
    stand_in = recording.stand_in(like)
    if _form_of(stand_in) != _form_of(like):  # as under XLA_USE_BF16
        raise NotImplementedError("a node would give its result another dtype")
    return stand_in


def _run(call: Any, places: list[int], operands: Sequence[Any]) -> list[torch.Tensor]:
    return call([operands[place] for place in places])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: Recording, *tensors: torch.Tensor) -> torch.Tensor:
        result, numbers = recorded.forward(tensors)
        ctx.recorded = recorded
        ctx.save_for_backward(*recorded.to_save(tensors), *numbers)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        if cotangent is not None:
            gradients = ctx.recorded.gradients(cotangent, ctx.saved_tensors)
            for index, gradient in zip(ctx.recorded.wanted, gradients, strict=True):
                found[1 + index] = gradient
        return tuple(found)


_apply, RecordedNode = recording.bare_apply(_Node), recording.node_type_of(_Node)
never_compile(_Node.backward)
