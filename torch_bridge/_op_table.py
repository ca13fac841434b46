"""The table of fixes, as Markdown."""

import torch

from torch_bridge._doctor import dtype_name
from torch_bridge._registry import COMPLEX, FLOATS, INTEGERS, all_fixes


def op_table() -> str:
    rows = [
        "# Op table\n",
        "`enable(only=..., skip=...)` takes these names. The faults are those of torch_xla 2.9 on",
        "its CPU plugin. `python -m torch_bridge ops` prints this page, and `doctor` checks it.\n",
        "| Fix | What stock torch_xla gets wrong | Checked for | aten ops |",
        "| --- " * 4 + "|",
    ]
    for name, fix in sorted(all_fixes().items()):
        ops = dict.fromkeys(f"`{b.op.overloadpacket.__name__}`" for b in fix.bindings)
        fault = fix.fault.replace("|", r"\|")
        rows.append(f"| `{name}` | {fault} | {_dtypes(fix.dtypes)} | {', '.join(ops)} |")
    return "\n".join(rows)


def _dtypes(dtypes: tuple[torch.dtype, ...]) -> str:
    names, rest = [], list(dtypes)
    for name, group in (("floats", FLOATS), ("integers", INTEGERS), ("complex", COMPLEX)):
        if set(group) <= set(rest):
            names.append(name)
            rest = [dtype for dtype in rest if dtype not in group]
    return ", ".join([*names, *map(dtype_name, rest)])
