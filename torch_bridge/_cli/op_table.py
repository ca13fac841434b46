"""The table of fixes, as Markdown."""

import torch

from torch_bridge._dispatch.dtypes import COMPLEX, FLOATS, INTEGERS, dtype_name
from torch_bridge._switch import all_fixes


def op_table() -> str:
    rows = [
        "# Op table\n",
        "`enable(only=..., skip=...)` takes these names. The faults are those of torch_xla 2.9 on",
        "its CPU plugin. `python -m torch_bridge ops` prints this page, and `doctor` checks it.\n",
        "| Fix | What stock torch_xla gets wrong | Checked for | What it replaces |",
        "| --- " * 4 + "|",
    ]
    for name, fix in sorted(all_fixes().items()):
        targets = [b.op.overloadpacket.__name__ for b in fix.bindings if b.op.namespace == "aten"]
        targets += [name for name, _ in fix.awaited]
        ops = dict.fromkeys(f"`{name}`" for name in (*targets, *(p.target for p in fix.patches)))
        on_host = ("runs partly on the host" if fix.fault else "runs on the host") * fix.on_host
        fault = "; ".join(filter(None, [fix.fault.replace("|", r"\|"), on_host]))
        name_cell = f"`{name}` (guard)" if fix.guard else f"`{name}`"
        rows.append(f"| {name_cell} | {fault} | {_dtypes(fix.dtypes)} | {', '.join(ops)} |")
    return "\n".join(rows)


def _dtypes(dtypes: tuple[torch.dtype, ...]) -> str:
    names, rest = [], list(dtypes)
    for name, group in (("floats", FLOATS), ("integers", INTEGERS), ("complex", COMPLEX)):
        if set(group) <= set(rest):
            names.append(name)
            rest = [dtype for dtype in rest if dtype not in group]
    return ", ".join([*names, *map(dtype_name, rest)])
