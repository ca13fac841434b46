"""accelerate on the device. No test looks for a TPU: they answer accelerate's own check."""

import copy
import os
import sys
from unittest import mock

import pytest
import torch
import torch_xla
from torch.utils.data import DataLoader

import torch_bridge
from torch_bridge._runtime import xla
from torch_bridge._runtime.hugging_face import reset_accelerate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]


@pytest.fixture
def accelerate():
    import accelerate

    reset_accelerate()
    with mock.patch.dict(os.environ):
        yield accelerate
    reset_accelerate()


@pytest.fixture
def told_of_a_tpu(accelerate, monkeypatch):
    def answer(check_is_tpu=False, check_is_gpu=False):
        return not check_is_gpu

    for name in "state", "accelerator", "utils.imports":
        monkeypatch.setattr(sys.modules[f"accelerate.{name}"], "is_torch_xla_available", answer)


def flags():
    return {
        name: os.environ[name] for name in os.environ if name.startswith("XLA_") and "BF16" in name
    }


@pytest.mark.usefixtures("told_of_a_tpu")
@pytest.mark.parametrize("by_variable", [False, True])
def test_bf16_on_a_tpu_is_autocast_over_float32_weights(accelerate, by_variable):
    if by_variable:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    accelerator = accelerate.Accelerator(mixed_precision=None if by_variable else "bf16")
    torch.manual_seed(0)
    layer, x, seen = torch.nn.Linear(16, 16), torch.randn(4, 16), []
    before = layer.weight.detach().clone()
    layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    model = torch.nn.Sequential(layer)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 2e-5))
    accelerator.backward(model(x.to(accelerator.device)).square().sum())
    optimizer.step()
    assert (flags(), seen, accelerator.mixed_precision) == ({}, [torch.bfloat16], "bf16")
    moved = (layer.weight.detach().cpu() - before).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, 2e-5), rtol=1e-2, atol=0)
    assert accelerate.Accelerator(mixed_precision="bf16").native_amp
    with pytest.raises(ValueError, match="already been initialized"):
        accelerate.Accelerator(mixed_precision="no")


@pytest.mark.usefixtures("told_of_a_tpu")
@pytest.mark.parametrize(
    ("name", "value", "autocasts"),
    [("XLA_USE_BF16", "1", False), ("XLA_DOWNCAST_BF16", "1", False), ("XLA_USE_BF16", "0", True)],
)
def test_the_users_flag_stands(accelerate, name, value, autocasts):
    os.environ[name] = value
    assert accelerate.Accelerator(mixed_precision="bf16").native_amp == autocasts
    assert flags() == {name: value}


@pytest.mark.usefixtures("told_of_a_tpu")
def test_a_request_to_downcast_stands(accelerate):
    os.environ["ACCELERATE_DOWNCAST_BF16"] = "1"
    assert not accelerate.Accelerator(mixed_precision="bf16").native_amp
    assert flags() == {"XLA_USE_BF16": "0", "XLA_DOWNCAST_BF16": "1"}


@pytest.mark.usefixtures("told_of_a_tpu")
def test_full_precision_stays(accelerate):
    assert not accelerate.Accelerator().native_amp
    assert flags() == {}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_metrics_get_every_sample_once(accelerate, mode):
    accelerator = accelerate.Accelerator()
    loader = accelerator.prepare(DataLoader(torch.arange(81), 2))
    with mode():
        gathered = [accelerator.gather_for_metrics(batch + 1).tolist() for batch in loader]
    assert [row for rows in gathered for row in rows] == list(range(1, 82))


def test_a_loader_ends_each_step_as_torch_xlas_does(accelerate):
    def syncs():
        loader = accelerate.Accelerator().prepare(DataLoader(torch.arange(8.0), 2))
        total, before = torch.zeros(2).to(torch_xla.device()), xla.sync_count()
        for batch in loader:
            total += batch
        return xla.sync_count() - before, total.tolist(), len(iter(loader))

    with torch_bridge.enabled(skip="accelerate_loader"):
        want = syncs()
    assert syncs() == want


def test_a_loader_has_its_attributes_and_raises_its_datasets_error(accelerate):
    def collate(rows):
        raise OSError("a bad file")

    rows = torch.arange(4)
    loader = accelerate.Accelerator().prepare(DataLoader(rows, 2, collate_fn=collate))
    assert copy.copy(loader).dataset is rows
    assert not hasattr(loader, "no_such_attribute")
    with pytest.raises(OSError, match="a bad file"):
        list(loader)


def test_a_checkpoint_keeps_slices_of_one_tensor(accelerate, device, tmp_path):
    from safetensors.torch import load_file

    accelerator, model, whole = accelerate.Accelerator(), torch.nn.Module(), torch.arange(4.0)
    model.first, model.second = map(torch.nn.Buffer, whole.to(device).split(2))
    accelerator.prepare(model)
    accelerator.save_state(tmp_path)
    saved = {name: x.tolist() for name, x in load_file(tmp_path / "model.safetensors").items()}
    assert saved == {"first": [0, 1], "second": [2, 3]}


@pytest.mark.parametrize("replicas", [1, 2])
def test_objects_are_gathered(accelerate, replicas):
    """Collectives hang between the CPU plugin's devices, so only this replica takes part."""
    accelerate.PartialState().num_processes = replicas
    assert accelerate.utils.gather_object([{1}, ("é", None)]) == [{1}, ("é", None)]
