"""PyTorch's databases of operators and modules, imported without their effects on the process."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from unittest import mock

import hypothesis
import torch


@contextlib.contextmanager
def _global_state_kept() -> Iterator[None]:
    """torch's test utilities freeze the backend flags, reseed, and load a hypothesis profile.

    They also read the command line as their own, `--seed` and `--help` included.
    """
    profile = hypothesis.settings.get_current_profile_name()
    with (
        torch.backends.__allow_nonbracketed_mutation(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(sys, "argv", sys.argv[:1]),
    ):
        yield
    hypothesis.settings.load_profile(profile)


with _global_state_kept():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import ModuleInfo, module_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, UnaryUfuncInfo

__all__ = ["BinaryUfuncInfo", "ModuleInfo", "OpInfo", "UnaryUfuncInfo", "module_db", "op_db"]
