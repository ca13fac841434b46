"""Running a matrix op on the host although torch_xla has a kernel for it.

An op with only a CPU kernel takes torch_xla's own fallback. Its counters see that, and so does
torch.compile, which would take the result of a plain copy for a constant.
"""

import torch

torch.library.define("xla_ops::on_host", "(str name, Tensor matrices, bool[] options) -> Tensor[]")


@torch.library.impl("xla_ops::on_host", "CPU")
def _run(name: str, matrices: torch.Tensor, options: list[bool]) -> list[torch.Tensor]:
    results = getattr(torch.ops.aten, name)(matrices, *options)
    return [result.resolve_conj().contiguous() for result in results]


def on_host(name: str, matrices: torch.Tensor, *options: bool) -> tuple[torch.Tensor, ...]:
    """The results of the aten op `name`, back on the device."""
    return tuple(torch.ops.xla_ops.on_host(name, matrices, options))
