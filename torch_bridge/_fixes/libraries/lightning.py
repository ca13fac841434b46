"""Lightning's precision plugin for XLA, in both of the packages that hold it."""

import functools
import importlib
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.libraries import Library
from torch_bridge._graph.splice import is_on_xla

_MIXED = "bf16-mixed"
# What a plugin for mixed precision does. The rest, such as ending a step, stays with XLA's.
_CASTING = ("forward_context", "convert_input", "convert_output")


def _create(plugins: str, stock: Kernel, self: Any, /, *args: Any, **kwargs: Any) -> None:
    if (*args, *kwargs.values()) != (_MIXED,):
        stock(self, *args, **kwargs)
        return
    stock(self, "32-true")
    self.precision = _MIXED
    mixed = importlib.import_module(plugins).MixedPrecision(_MIXED, "xla")
    vars(self).update({name: getattr(mixed, name) for name in _CASTING})


def _example(plugins: str, x: torch.Tensor) -> torch.Tensor:
    kinds = importlib.import_module(plugins)
    plugin = kinds.XLAPrecision(_MIXED) if is_on_xla(x) else kinds.MixedPrecision(_MIXED, "cpu")
    with plugin.forward_context():
        return x[3:] @ x[3:].T


def _define(package: str, *modules: str) -> None:
    fix = Fix(
        f"{package}_bf16",
        f'Lightning refuses `precision="{_MIXED}"` on XLA',
        dtypes=(torch.float32,),
        example=functools.partial(_example, modules[0]),
        library=Library(package, ">=2.6,<3"),
    )
    for plugins in modules:
        fix.wrap(f"{plugins}.XLAPrecision.__init__")(functools.partial(_create, plugins))


_define("lightning", "lightning.pytorch.plugins", "lightning.fabric.plugins")
_define("pytorch_lightning", "pytorch_lightning.plugins")
