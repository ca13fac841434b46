"""Lightning's `Trainer` and `Fabric`.

Both ask torch_xla how many TPUs there are. Each program answers, so that nothing is probed.
"""

import contextlib
import logging
import tempfile
from unittest import mock

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning import fabric, pytorch
from torch import nn

from ._pieces import built, integers, noise, sync

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@contextlib.contextmanager
def _folder_on_a_machine_with(*, tpus):
    answers = {"auto_device_count": lambda *_: tpus, "is_available": lambda *_: tpus > 0}
    with (
        mock.patch.multiple(fabric.accelerators.XLAAccelerator, **answers),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield folder


def _plain_strategy(flavour, device):
    """One that treats the device as any other, and so saves its tensors as they are."""

    class AnyDevice(flavour.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    return flavour.strategies.SingleDeviceStrategy(torch.device(device), AnyDevice())


def _network():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))


class _Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = built(_network, "cpu")
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch):
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def on_train_batch_end(self, *_):
        sync(self.device)

    def validation_step(self, batch):
        logits = self.network(batch[0])
        self.accuracy(logits, batch[1])
        self.log_dict({"accuracy": self.accuracy, "held_out": F.cross_entropy(logits, batch[1])})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 20)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def _fit(device, folder, *, epochs, resume=False, **options):
    rows = list(zip(noise("cpu", 16, 3, 4, 4), integers("cpu", 3, 16), strict=True))
    data, model = torch.utils.data.DataLoader(rows, 4), _Classifier()
    trainer = lightning.Trainer(
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[pytorch.callbacks.ModelCheckpoint(folder, monitor="held_out", save_last=True)],
        gradient_clip_val=0.5,
        **options or {"strategy": _plain_strategy(pytorch, device)},
    )
    trainer.fit(model, data, data, ckpt_path=f"{folder}/last.ckpt" if resume else None)
    assert trainer.strategy.root_device.type == torch.device(device).type
    logged = [trainer.callback_metrics[name] for name in ("loss_epoch", "accuracy", "held_out")]
    return *model.state_dict().values(), *logged


def lightning_fit(device):
    with _folder_on_a_machine_with(tpus=0) as folder:
        return _fit(device, folder, epochs=2)


def lightning_resume(device):
    with _folder_on_a_machine_with(tpus=0) as folder:
        _fit(device, folder, epochs=1)
        return _fit(device, folder, epochs=2, resume=True)


@contextlib.contextmanager
def _folder_and_accelerator(device):
    """What a user of a TPU writes. `accelerator="tpu"` takes whichever XLA device there is."""
    on_xla = torch.device(device).type == "xla"
    with _folder_on_a_machine_with(tpus=int(on_xla)) as folder:
        yield folder, {"accelerator": "tpu" if on_xla else "cpu", "devices": 1}


def lightning_resume_with_its_xla_strategy(device):
    with _folder_and_accelerator(device) as (folder, options):
        _fit(device, folder, epochs=1, **options)
        return _fit(device, folder, epochs=2, resume=True, **options)


def lightning_fit_in_mixed_precision(device):
    """The results are held to bfloat16's tolerance, and the dtypes of the layers are compared."""
    dtypes = set()

    def note(layer, _, result):
        if isinstance(layer, nn.Linear):
            dtypes.add(f"{layer.weight.dtype} weights give {result.dtype}")

    with (
        _folder_and_accelerator(device) as (folder, options),
        nn.modules.module.register_module_forward_hook(note),
    ):
        results = _fit(device, folder, epochs=1, precision="bf16-mixed", **options)
    return sorted(dtypes), [result.bfloat16() for result in results]


def lightning_fabric(device):
    with _folder_on_a_machine_with(tpus=0) as folder:
        runner = lightning.Fabric(strategy=_plain_strategy(fabric, device))
        model = built(_network, "cpu")
        model, optimizer = runner.setup(model, torch.optim.Adam(model.parameters(), 1e-2))
        for step, keep in enumerate([runner.save, runner.load, None]):
            optimizer.zero_grad()
            runner.backward(model(noise(device, 4, 3, 4, 4, seed=step)).sin().mean())
            optimizer.step()
            sync(device)
            if keep:
                keep(f"{folder}/state", {"model": model, "optimizer": optimizer})
    return tuple(model.state_dict().values())
