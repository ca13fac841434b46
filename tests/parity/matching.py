"""Which of OpInfo's operators exercise a fix, worked out from its name and its bindings."""

import contextlib
import functools
import itertools
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .checks import cells_of
from .checks.operators import Call, first_gradient, operators, results, takes_float32
from .placement import unmoved

# What aten adds to an op's public name.
AFFIXES = re.compile(r"^_*(native_)?|(_with_indices)?(_backward(_data)?|_forward)?_*$")
TRACED_SAMPLES = 4


def operators_for(fix) -> list[str]:
    """Those named as the fix or its ops are, and for any other op the simplest that calls it."""
    found = set(_named(fix.name))
    for op in dict.fromkeys(binding.op.overloadpacket.__name__ for binding in fix.bindings):
        found.update(_named(op))
        if not _named(op) and not any(op in _calls_of(name) for name in found):
            callers = [name for name in _compared() if op in _calls_of(name)]
            found.update(sorted(callers, key=lambda name: len(_calls_of(name)))[:1])
    return sorted(found)


@functools.cache
def _compared():
    """The operators that have a cell."""
    names = {cell.op for check in ("sweep", "wide") for cell in cells_of(check)}
    return {name: op for name, op in operators(lambda op: True).items() if name in names}


@functools.cache
def _named(name):
    stem = AFFIXES.sub("", name)
    return [key for key, op in _compared().items() if stem in _aten_names(op)]


def _aten_names(op):
    names = [op.name, *(alias.name for alias in op.aliases)]
    return {name.removeprefix("nn.functional.").replace(".", "_").lstrip("_") for name in names}


@functools.cache
def _calls_of(name):
    """The aten ops that the CPU runs for an operator's first samples, forward and backward."""
    op, recorder = _compared()[name], _Recorder()
    samples = op.sample_inputs("cpu", torch.float32, set_seed=False) if takes_float32(op) else ()
    for call in map(Call.of, itertools.islice(samples, TRACED_SAMPLES)):
        if call.args and torch.is_tensor(call.args[0]) and not call.args[0].numel():
            continue  # some of the CPU's backward passes kill the process on an empty tensor
        run = first_gradient if op.supports_autograd else results
        with recorder, contextlib.suppress(Exception):
            run(op, call, unmoved)
    return recorder.ops


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})
