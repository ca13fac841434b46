"""Addresses tell which tensors share memory, and are never those of real memory."""

import gc
import itertools

import pytest
import torch
import torch_xla

from architectures import model_and_inputs

pytestmark = pytest.mark.usefixtures("fixes")


def test_offsets_are_the_cpus(device):
    def offsets(x):
        views = x.detach(), x.data[1], x[1:][1:], x.t()[2], x[:, 1:].t()[1][1:], x.view(-1)[-1]
        torch_xla.sync()
        return [view.data_ptr() - x.untyped_storage().data_ptr() for view in views]

    x = torch.zeros(3, 4, dtype=torch.int16)
    assert offsets(x.to(device)) == offsets(x)


def test_an_address_outlasts_writes_and_steps(device):
    x = torch.ones(3).to(device)
    before = x.data_ptr()
    gc.collect()
    x.add_(1)
    x.data[0] = 5
    torch_xla.sync()
    assert x.data_ptr() == x.untyped_storage().data_ptr() == before


def test_ranges_are_apart_and_beyond_all_memory(device):
    x = torch.empty(2**31, dtype=torch.uint8, device=device)
    tensors = [x, x.clone(), torch.ones((), device=device), torch.ones((), device=device)]
    ranges = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))
    assert 2**57 < ranges[0][0] < ranges[-1][1] < 2**63


def test_an_empty_tensor_has_no_address(device):
    x = torch.ones(0, 3).to(device)
    assert x.data_ptr() == x.untyped_storage().data_ptr() == 0


def test_safetensors_sees_ties_and_nothing_else(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    x, path = torch.arange(6.0).to(device), tmp_path / "weights"
    tensors = {"a": x[:3], "b": x[3:], "c": x.clone()}
    safetensors.save_file(tensors, path)
    loaded = safetensors.load_file(path)
    assert all(torch.equal(loaded[name], x.cpu()) for name, x in tensors.items())
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.save_file({"a": x, "b": x[1:]}, path)


@pytest.mark.slow
def test_save_pretrained_with_tied_weights(device, tmp_path):
    model, _ = model_and_inputs("gpt2")
    model.to(device)
    for weight in model.parameters():
        weight.data.add_(1)
    torch_xla.sync()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)
