"""`torch.save` and `torch.load` keep values, sharing and devices."""

import io
import pickle

import pytest
import torch
import torch_xla
from torch import nn

import torch_bridge

pytestmark = pytest.mark.usefixtures("fixes")
either_format = pytest.mark.parametrize("is_zip", [True, False])


def saved(value, is_zip=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=is_zip)
    return io.BytesIO(file.getvalue())


def family(device):
    x = torch.arange(12.0).reshape(3, 4).to(device)
    return [x[1], x, x.detach(), x.t(), x[:, 1::2], x[2, 1], x[0].expand(2, 4), x.clone(), x[:0]]


def after_writes(tensors):
    tensors[0].neg_()
    tensors[4].add_(100)
    torch_xla.sync()
    return [x.tolist() for x in tensors]


@either_format
@pytest.mark.parametrize(
    ("source", "place", "target"),
    [
        ("cpu", "xla", "xla"),
        ("cpu", torch.device("xla:0"), "xla"),
        ("cpu", {"cpu": "xla:0"}, "xla"),
        ("xla", None, "xla"),
        ("xla", "xla:0", "xla"),
        ("xla", "cpu", "cpu"),
        ("xla", {"xla:0": "cpu"}, "cpu"),
        ("xla", lambda storage, _: storage, "cpu"),
        ("xla", lambda *_: None, "xla"),
    ],
)
def test_views_come_back_sharing(source, place, target, is_zip):
    loaded = torch.load(saved(family(source), is_zip), map_location=place)
    assert {x.device.type for x in loaded} == {target}
    assert after_writes(loaded) == after_writes(family("cpu"))


@pytest.mark.parametrize("source", ["cpu", "xla"])
def test_odd_tensors(source, device):
    z = torch.tensor([1 + 2j, 3j]).to(source)
    image = torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last).to(source)
    bits = torch.ones(2).to(source).view(torch.int32)
    values = [
        z,
        z.conj(),
        z.clone().conj().imag,
        image,
        bits,
        torch.tensor(1).to(source),
        torch.ones(2).to(source) > 0,
    ]
    loaded = torch.load(saved(values), map_location=device)
    assert [(x.dtype, x.device, x.tolist()) for x in loaded] == [
        (x.dtype, device, x.tolist()) for x in values
    ]


def test_tensors_that_changed_their_shape_in_place(device):
    x, y, z, out = (torch.arange(6.0).view(2, 3).to(device) for _ in range(4))
    grown = torch.add(x, 1, out=x.new_empty(0))
    values = [x.detach(), x.t_(), y.detach(), y.resize_(2), z.unsqueeze_(0), out.set_(z), grown]
    assert [x.tolist() for x in torch.load(saved(values))] == [x.tolist() for x in values]


@either_format
def test_a_whole_model_trains_on(is_zip, device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    loaded = torch.load(saved(model, is_zip), map_location=device, weights_only=False)
    for net, place in (model, "cpu"), (loaded, device):
        net(torch.ones(2).to(place)).sum().backward()
    assert loaded[1].weight is loaded[0].weight
    torch.testing.assert_close(loaded[0].weight.grad.cpu(), model[0].weight.grad)


def test_a_tensor_that_needs_a_gradient_is_a_leaf(device):
    x = torch.load(saved(torch.ones(2).to(device).requires_grad_() * 2))
    assert x.is_leaf
    assert x.requires_grad


def test_files_pass_to_and_from_stock(device):
    ours, want = saved(family(device)), [x.tolist() for x in family("cpu")]
    with torch_bridge.enabled(only=[]):
        theirs = saved(family(device))
        assert [x.tolist() for x in torch.load(ours)] == want
    assert [x.tolist() for x in torch.load(theirs, map_location=device)] == want
    assert [x.tolist() for x in pickle.loads(pickle.dumps(family(device)))] == want


def test_a_mapped_file(device, tmp_path):
    torch.save(family(device), tmp_path / "file")
    assert after_writes(torch.load(tmp_path / "file", mmap=True)) == after_writes(family("cpu"))


def test_each_save_reads_anew(device):
    x = torch.ones(2).to(device)
    saved(x)
    assert torch.load(saved(x.add_(1))).tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_bare_storage_is_refused_and_leaves_nothing_behind(device):
    with pytest.raises(NotImplementedError, match="bare storage"):
        torch.load(saved(torch.ones(2).untyped_storage()), map_location=device)
    assert torch.load(saved(torch.ones(2))).is_cpu
