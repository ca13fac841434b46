"""Every binding beside stock, on calls that the CPU refuses: what runs on stock must run."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_bridge
from binding_calls import call_of, checked_ops
from fix_groups import each_group, torch_fixes
from torch_bridge._dispatch import schema


def under_autocast(op, values, device):
    """Autocast leaves bfloat16 beside float32, so each float operand in turn is the narrow one."""
    floats = [i for i, v in enumerate(values) if torch.is_tensor(v) and v.is_floating_point()]
    for narrow in floats[:2]:
        yield moved(values, device, {narrow: lambda x: x.bfloat16().to(device)})


def with_a_host_operand(op, values, device):
    tensors = [i for i, v in enumerate(values) if torch.is_tensor(v)]
    for left_behind in tensors if len(tensors) > 1 else ():
        yield moved(values, device, {left_behind: torch.clone})


def in_a_dtype_that_the_cpu_lacks(op, values, device):
    names = schema.names_of(op)
    data = [
        i for i, v in enumerate(values) if torch.is_tensor(v) and not schema.is_index(op, names[i])
    ]
    indices = [i for i, v in enumerate(values) if torch.is_tensor(v) and i not in data]
    if indices:
        yield moved(values, device, dict.fromkeys(indices, lambda x: x.float().to(device)))
    for dtype in (torch.uint32, torch.float8_e4m3fn):
        yield moved(values, device, dict.fromkeys(data, lambda x, d=dtype: x.to(d).to(device)))


def moved(values, device, exceptions):
    def make():
        return [
            exceptions[i](v) if i in exceptions else v.to(device) if torch.is_tensor(v) else v
            for i, v in enumerate(values)
        ]

    return make


def error_of(op, make, context):
    """The graph is lowered to HLO, where torch_xla finds its errors, and not compiled."""
    import torch_xla

    try:
        with context:
            results = tree_leaves(schema.by_position(op, op)(*make()))
        if on_device := [x for x in results if torch.is_tensor(x) and x.is_xla]:
            torch_xla._XLAC._get_xla_tensors_hlo(on_device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    return None


@pytest.mark.parametrize(
    "variants", [under_autocast, with_a_host_operand, in_a_dtype_that_the_cpu_lacks]
)
@each_group
def test_what_runs_on_stock_runs(group, variants, device):
    context = torch.autocast("xla") if variants is under_autocast else contextlib.nullcontext()
    ops = checked_ops(group())
    calls = [(op, make) for op in ops for make in variants(op, call_of(op), device)]
    with torch_bridge.enabled(only=[]):
        accepted = [call for call in calls if not error_of(*call, context)]
    with torch_bridge.enabled():
        errors = [
            f"{op}: {error}" for op, make in accepted if (error := error_of(op, make, context))
        ]
    assert len(accepted) > 50 or group is not torch_fixes
    assert not errors, "\n".join(errors)
