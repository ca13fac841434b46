"""Which fix, of those that are off, would remove a difference. Each is tried before it is named."""

import bisect
import contextlib
from collections.abc import Callable

import torch

from torch_bridge import _switch
from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare.agreement import Tolerances
from torch_bridge._diagnostics.compare.draws import is_random, random_op_mismatch, without_generator
from torch_bridge._diagnostics.compare.program import fork_rng
from torch_bridge._diagnostics.compare.verdict import judge_outcome
from torch_bridge._dispatch.fix import Fix
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import OpOverload
from torch_bridge._switch import all_fixes


def fix_for(call: Call, device: torch.device, tolerances: Tolerances) -> str | None:
    """The fix that makes the device agree on the CPU call `call`."""

    def agrees() -> bool:
        if is_random(call.op):
            return not random_op_mismatch(call, call.to(device))
        expected, actual = _outcome(call), _outcome(call.to(device))
        if isinstance(actual, Exception):
            return type(actual) is type(expected)
        return not judge_outcome(call, expected, actual, tolerances).mismatch

    return _fix_of_op(call.op, agrees, device)


def fix_for_fallback(call: Call, device: torch.device) -> str | None:
    """The fix that keeps the CPU call `call` on the device."""

    def stays() -> bool:
        moved, before = without_generator(call).to(device), xla.fallback_count()
        return not isinstance(_outcome(moved), Exception) and xla.fallback_count() == before

    return _fix_of_op(call.op, stays, device)


def fixes_of_derivative(op: object) -> list[str]:
    """The fixes, off now, after which other backward ops may run for `op`."""
    off = _fixes_off()
    return [f.name for f in off if any(b.op is op and b.key == "AutogradXLA" for b in f.bindings)]


def fix_added(name: str) -> contextlib.AbstractContextManager[None]:
    return _switch.enabled([*_switch.active_fixes(), name])


def fix_that_patches(target: str) -> str | None:
    """The fix, off now, that replaces the dotted name `target`."""
    return next((f.name for f in _fixes_off() if any(p.target == target for p in f.patches)), None)


def fix_found_by_trial(agrees: Callable[[], bool]) -> str | None:
    """A fix without which `agrees()` stays false, if it is true with all of them on."""
    off = [fix.name for fix in sorted(_fixes_off(), key=lambda fix: not fix.guard)]

    def agrees_up_to(last: int) -> bool:
        with _switch.enabled(skip=off[last + 1 :]):
            return agrees()

    if not off or not agrees_up_to(len(off) - 1):
        return None
    return off[bisect.bisect_left(range(len(off) - 1), True, key=agrees_up_to)]


def _fix_of_op(op: OpOverload, is_cured: Callable[[], bool], device: torch.device) -> str | None:
    """A fix may only wrap the op for another purpose, or mend only some of its cases."""
    binding = [fix for fix in _fixes_off() if op in fix.ops or op.name() in dict(fix.awaited)]
    if device.type != "xla" or not binding:
        return None
    # Guards come on with any fix, which must not get the credit for them.
    names = [fix.name for fix in sorted(binding, key=lambda fix: not fix.guard)]
    with fork_rng(device, None):
        for name in names:
            with fix_added(name):
                if is_cured():
                    return name
        return fix_found_by_trial(is_cured)


def _fixes_off() -> list[Fix]:
    active = _switch.active_fixes()
    return [fix for name, fix in all_fixes().items() if name not in active]


def _outcome(call: Call) -> list[object] | Exception:
    """The results on the CPU, or the error."""
    try:
        return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in call.run()]
    except Exception as error:
        return error
