"""Run every binding as for a TPU, beside the CPU, and check the ops and dtypes of its modules.

python -m tests.tpu.bindings [--save FOLDER] [NAME ...]
"""

import argparse
import hashlib
import sys
from pathlib import Path

from .pretence import pretend  # isort: skip (first, as it sets XLA's flags)

import torch
from torch.utils._pytree import tree_leaves

import stablehlo._jax_internals
import torch_bridge
from torch_bridge._cli.checks import attempt, subjects
from torch_bridge._diagnostics.compare import accuracy
from torch_bridge._dispatch import schema

from ..support.binding_calls import call_of
from ..support.fix_groups import library_fixes, torch_fixes
from .census import ops_and_dtypes
from .forms import FORMS
from .vocabulary import objections

DTYPES = (torch.bfloat16, torch.float32, torch.float64, torch.int64)
aten = torch.ops.aten
WITHOUT_DERIVATIVE = (aten._embedding_bag_forward_only.default, aten.embedding_renorm.default)
NOT_COMPARABLE = {
    ("convolution", torch.float64): "a fault of the CPU plugin, which a TPU's form does not mend",
    ("matmul", torch.float16): "the same",
    ("fft", torch.float64): "it gives complex128, which a TPU lacks",
    ("nan_to_num", torch.float64): "a TPU's float64 has the limits of float32",
}


def dtypes_for(name, subject):
    dtypes = [dtype for dtype in subject.dtypes if dtype in DTYPES] or subject.dtypes[:1]
    return [dtype for dtype in dtypes if (name, dtype) not in NOT_COMPARABLE]


def plain_call(op, *, with_gradient):
    def example(x):
        values = [v.clone().to(x.device) if torch.is_tensor(v) else v for v in call_of(op)]
        first = next(filter(torch.is_tensor, values))
        first.requires_grad_(with_gradient and first.is_floating_point())
        result = tree_leaves(schema.by_position(op, op)(*values))[0]
        if not first.requires_grad:
            return result
        return result.detach(), torch.autograd.grad(result, first, torch.ones_like(result))

    return example


def cases(fixes, modules):
    """The examples and the forms, then a simple call of each op whose fix they leave a gap in."""
    for name, subject in subjects().items():
        yield from ((name, subject.example, dtype) for dtype in dtypes_for(name, subject))
    yield from ((name, example, torch.float32) for name, example in FORMS.items())
    for name, fix in fixes.items():
        missed = [binding.op for binding in fix.bindings if not was_lowered(binding, modules)]
        lacks_backward = any("backward" in str(op) for op in missed)
        for op in (b.op for b in fix.bindings if b.kind == "lower" and "backward" not in str(b.op)):
            if op in missed or lacks_backward:
                with_gradient = lacks_backward and op not in WITHOUT_DERIVATIVE
                yield name, plain_call(op, with_gradient=with_gradient), torch.float32


def was_lowered(binding, modules):
    return binding.kind != "lower" or any(fn is binding.function for fn, _ in modules)


def problems(names, modules):
    accuracy._on_tpu = lambda: False  # the CPU plugin computes, so its accuracy counts
    fixes = torch_fixes() | library_fixes()
    for name, example, dtype in cases(fixes, modules):
        if not names or name in names:
            seen = len(modules)
            if fault := attempt(example, dtype).fault:
                yield f"{name}, {dtype}: {fault}"
            pairs = set().union(*(ops_and_dtypes(text) for _, text in modules[seen:]))
            yield from (f"{name}: {objection}" for objection in objections(pairs))
    for name, fix in fixes.items():
        if not names or name in names:
            missed = (b.op for b in fix.bindings if not was_lowered(b, modules))
            yield from (f"{name}: nothing reaches {op}; add a call to forms.py" for op in missed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only these fixes, programs or forms")
    parser.add_argument("--save", type=Path, help="a folder for `stablehlo check --modules`")
    options = parser.parse_args()
    modules, found = pretend(), 0
    with torch_bridge.enabled():
        for problem in problems(options.names, modules):
            print(problem, flush=True)
            found += 1
    for fn, text in modules if options.save else ():
        digest = hashlib.sha1(text.encode()).hexdigest()[:6]
        name = f"{getattr(fn, '__name__', 'op').strip('_<>')}_{digest}"
        options.save.mkdir(parents=True, exist_ok=True)
        (options.save / f"{name}.mlir").write_text(stablehlo._jax_internals._in_old_ops(text))
    print(f"{len(modules)} modules, {found} problems")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
