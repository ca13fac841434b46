"""Which fix, of those that are off, would remove a difference."""

import bisect
from collections.abc import Callable

import torch

from torch_bridge import _switch
from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare.agreement import Tolerances
from torch_bridge._diagnostics.compare.draws import is_random, random_op_mismatch
from torch_bridge._diagnostics.compare.verdict import judge
from torch_bridge._dispatch.fix import Fix
from torch_bridge._switch import all_fixes


def fix_that_binds(op: object, key: str | None = None) -> str | None:
    """The fix, off now, that replaces `op` at the dispatch key `key`, or at any."""
    off = [fix for fix in _fixes_off() if op in fix.ops]
    bound = (f.name for f in off for b in f.bindings if b.op is op and key in (None, b.key))
    return next(bound, None)


def fix_for(
    call: Call, forward_op: object, device: torch.device, tolerances: Tolerances
) -> str | None:
    """The fix that makes the CPU call `call` agree. It is tried, as a fix mends only some cases."""
    if device.type != "xla":
        return None
    # Such a fix replaces the whole derivative, so this backward op would no longer run.
    if forward_op is not call.op and (name := fix_that_binds(forward_op, "AutogradXLA")):
        return name
    name = fix_that_binds(call.op)
    if name is None:
        return None
    with _switch.enabled():
        if is_random(call.op):
            return None if random_op_mismatch(call, call.to(device)) else name
        fixed = _outcome(call.to(device))
    expected = _outcome(call)
    if isinstance(expected, list) and isinstance(fixed, list):
        return None if judge(call, expected, fixed, tolerances).mismatch else name
    return name if fixed is expected else None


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


def _fixes_off() -> list[Fix]:
    active = _switch.active_fixes()
    return [fix for name, fix in all_fixes().items() if name not in active]


def _outcome(call: Call) -> list[object] | type[Exception]:
    """The results on the CPU, or the type of the error."""
    try:
        return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in call.run()]
    except Exception as error:
        return type(error)
