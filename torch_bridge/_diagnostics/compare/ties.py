"""Weights that a model shares on the CPU, and would no longer share after `Module.to`."""

import collections

import torch

from torch_bridge._diagnostics.compare.agreement import Mismatch
from torch_bridge._diagnostics.compare.remedy import fix_that_patches
from torch_bridge._diagnostics.compare.report import Difference, difference_at
from torch_bridge._diagnostics.sites import Site
from torch_bridge._runtime import targets


def broken_ties(
    modules: list[tuple[str, torch.nn.Module]], device: torch.device
) -> list[Difference]:
    """One difference for each trainable parameter with several names, if a move would split it."""
    names = collections.defaultdict(list)
    for path, module in modules:
        for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if parameter.requires_grad and parameter.device.type != device.type:
                names[id(parameter)].append(name)
    ties = [tied for tied in names.values() if len(tied) > 1]
    if not ties or _move_keeps_ties(device):
        return []
    fix = fix_that_patches(targets.MODULE_APPLY) if device.type == "xla" else None
    return [
        difference_at(
            Site("torch.nn.Module.to", tied[1].rpartition(".")[0], None, backward=False),
            Mismatch(
                "tie",
                f"{' and '.join(tied)} are one parameter on the CPU; moved to the device, they "
                "are separate, and train apart",
            ),
            fix,
        )
        for tied in ties
    ]


def _move_keeps_ties(device: torch.device) -> bool:
    weight = torch.nn.Parameter(torch.zeros(1, device="cpu"))
    probe = torch.nn.ModuleList([torch.nn.ParameterList([weight]) for _ in range(2)])
    return len(list(probe.to(device).parameters())) == 1
