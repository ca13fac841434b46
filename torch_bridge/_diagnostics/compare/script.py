"""A stand-alone script that shows one op differing between the CPU and the device."""

import base64
import functools
import io
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_bridge import _switch
from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare.agreement import Tolerances, tolerance_of
from torch_bridge._diagnostics.compare.report import Difference

_MAX_LITERAL_ELEMENTS = 64
_MAX_EMBEDDED_BYTES = 2**20

_SCRIPT = """\
# One op whose result on the device is not its result on the CPU.
# Found as {site!r}

{imports}

{setup}


def run(device):
{body}


expected, actual = run("cpu"), run({device!r})
torch.testing.assert_close(
    actual, expected, rtol={rtol!r}, atol={atol!r}, equal_nan=True, check_device=False
)
print("The device matches the CPU.")
"""


def reproduction(
    call: Call, difference: Difference, device: torch.device, tolerances: Tolerances
) -> Callable[[Path], None]:
    """A function that writes the script for `call`, with the fixes that are on now."""
    fixes = sorted(_switch.active_fixes()) if device.type == "xla" else []
    return functools.partial(_write, call, difference, device, tolerances, fixes)


def _write(
    call: Call,
    difference: Difference,
    device: torch.device,
    tolerances: Tolerances,
    fixes: list[str],
    path: Path,
) -> None:
    tensors: list[torch.Tensor] = []
    body = _body(call, tensors)
    imports, setup = _inputs(tensors, path)
    imports += ["import torch", *["import torch_xla"] * (device.type == "xla")]
    if fixes:
        imports.append("import torch_bridge")
        setup += f"\ntorch_bridge.enable(only={fixes!r})"
    if call.op.namespace != "aten":
        setup += f"\n# Import the module that defines torch.ops.{call.op.namespace} first."
    rtol, atol = max((tolerance_of(x.dtype, tolerances) for x in tensors), default=(0.0, 0.0))
    script = _SCRIPT.format(
        site=str(difference),
        imports="\n".join(imports),
        setup=setup,
        body=textwrap.indent(body, "    "),
        device=device.type,
        rtol=rtol,
        atol=atol,
    )
    path.write_text(script, encoding="utf-8")


def _body(call: Call, tensors: list[torch.Tensor]) -> str:
    arguments = [_expression(value, tensors) for value in call.args]
    arguments += [f"{key}={_expression(value, tensors)}" for key, value in call.kwargs.items()]
    result = f"torch.ops.{call.op}({', '.join(arguments)})"
    if call.cotangent is not None:
        cotangent = _expression(call.cotangent, tensors)
        return (
            "x = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]\n"
            f"return torch.autograd.grad({result}, x[:-1], {cotangent})"
        )
    return f"x = [tensor.to(device, copy=True) for tensor in inputs]\nreturn {result}"


def _inputs(tensors: list[torch.Tensor], path: Path) -> tuple[list[str], str]:
    """The imports and the statement that define `inputs`."""
    if all(x.numel() <= _MAX_LITERAL_ELEMENTS for x in tensors):
        return [], "inputs = [\n" + "".join(f"    {_literal(x)},\n" for x in tensors) + "]"
    saved = io.BytesIO()
    torch.save(tensors, saved)
    if saved.tell() > _MAX_EMBEDDED_BYTES:
        path.with_name(path.name + ".pt").write_bytes(saved.getvalue())
        return [], 'inputs = torch.load(__file__ + ".pt")'
    shapes = "".join(f"# x[{i}]: {x.dtype}, {tuple(x.shape)}\n" for i, x in enumerate(tensors))
    data = base64.b64encode(saved.getvalue()).decode()
    statement = f'{shapes}inputs = torch.load(io.BytesIO(base64.b64decode("{data}")))'
    return ["import base64", "import io"], statement


def _literal(x: torch.Tensor) -> str:
    if not x.numel():
        return f"torch.empty({tuple(x.shape)}, dtype={x.dtype})"
    return f"torch.tensor({_expression(x.tolist(), [])}, dtype={x.dtype})"


def _expression(value: Any, tensors: list[torch.Tensor]) -> str:
    """Python for an argument of an op. Tensors join `tensors`, and are named by their index."""
    match value:
        case torch.Tensor():
            tensors.append(value)
            return f"x[{len(tensors) - 1}]"
        case list() | tuple():
            return f"[{', '.join(_expression(item, tensors) for item in value)}]"
        case torch.device():
            return "device"
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case complex():
            return f"complex({_expression(value.real, [])}, {_expression(value.imag, [])})"
    return repr(value)
