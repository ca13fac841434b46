"""transformers' `Trainer`, which saves in a way of its own wherever torch_xla is installed."""

import importlib
import os
import sys
import tempfile
import types
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.libraries import Library
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import hugging_face, xla

_TRAINER = Library("transformers.trainer", ">=4.57,<6")


def _example(x: torch.Tensor) -> bool:
    """Whether a subclass is asked to save. One that was set up would take every device."""
    if not is_on_xla(x):
        return True
    base = importlib.import_module(_TRAINER.module).Trainer
    kind = type("Own", (base,), {"_save": lambda _, folder: os.mkdir(f"{folder}/own")})
    trainer: Any = object.__new__(kind)
    trainer.args = types.SimpleNamespace(should_save=True, push_to_hub=False)
    trainer.model, trainer.processing_class = torch.nn.Identity(), None
    trainer.accelerator = types.SimpleNamespace(unwrap_model=torch.nn.Identity())
    trainer.is_fsdp_xla_enabled = trainer.is_fsdp_xla_v1_enabled = False
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_model(folder)
        return "own" in os.listdir(folder)


trainer_save = Fix(
    "trainer_save",
    "`Trainer` ignores a subclass's way to save, so sentence-transformers cannot load or resume",
    dtypes=(torch.float32,),
    needs=("data_ptr", "save_and_load"),
    example=_example,
    library=_TRAINER,
)


@trainer_save.wrap("transformers.trainer.Trainer.save_model")
def _save_model(
    stock: Kernel, self: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    uses_xla = sys.modules[_TRAINER.module].is_torch_xla_available()
    if not uses_xla or not hugging_face.has_own_save(self) or self.is_fsdp_xla_enabled:
        stock(self, output_dir, _internal_call)
        return
    xla.torch_xla().sync()  # in every replica, or the one that saves would wait for the others
    if self.args.should_save:
        folder = self.args.output_dir if output_dir is None else output_dir
        hugging_face.save_as_on_cuda(self, folder)
    if self.args.push_to_hub and not _internal_call:
        self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
