"""Packed sequences in recurrent layers, against the CPU's."""

import pytest
import torch
import torch_xla
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch_xla.debug import metrics

import torch_bridge
from counters import ops_run_on_host


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "options", "lengths"),
    [
        ("RNN", {"num_layers": 2, "nonlinearity": "relu"}, [3, 2, 2]),
        ("LSTM", {"bidirectional": True, "batch_first": True, "proj_size": 2}, [1, 3, 2]),
        ("GRU", {"num_layers": 2}, [2, 1, 3]),
        ("GRU", {"bidirectional": True, "bias": False}, [2, 2, 1]),
    ],
)
def test_layers(name, options, lengths, device):
    metrics.clear_all()
    results = []
    for place, module in ((device, nn), ("cpu", nn.modules.rnn)):
        torch.manual_seed(0)
        layer = getattr(module, name)(2, 3, **options).to(place)
        x = sample(3, 3, 2).to(place).requires_grad_()
        is_sorted = lengths == sorted(lengths, reverse=True)
        packed, state = layer(pack_padded_sequence(x, lengths, layer.batch_first, is_sorted))
        padded, found = pad_packed_sequence(packed, layer.batch_first, 0.5, total_length=4)
        outputs = [padded, *(state if name == "LSTM" else [state])]
        sum(output.square().sum() for output in outputs).backward()
        torch_xla.sync()
        results.append([*outputs, found, x.grad, *(p.grad for p in layer.parameters())])
    assert ops_run_on_host() == []
    assert_close(*results, check_device=False)


def test_a_gru_that_is_bidirectional_by_position(device):
    results = []
    for place, module in ((device, nn), ("cpu", nn.modules.rnn)):
        torch.manual_seed(0)
        results.append(
            module.GRU(2, 3, 1, True, False, 0.0, True).to(place)(sample(2, 1, 2).to(place))
        )
    assert_close(*results, check_device=False)


def test_lengths_that_are_sorted_on_the_device(device):
    results = []
    for place in (device, "cpu"):
        x, lengths = sample(3, 3).to(place).requires_grad_(), torch.tensor([1, 3, 2]).to(place)
        data = pack_padded_sequence(x, lengths, enforce_sorted=False).data
        data.square().sum().backward()
        order, rows = lengths.sort().indices, x.detach()
        moved = rows.index_copy(0, order, rows), rows.clone().index_add_(0, order, rows, alpha=2)
        chosen = rows.index_select(1, lengths.max(0).indices), nn.functional.embedding(order, rows)
        results.append([data, x.grad, *moved, *chosen])
    assert_close(*results, check_device=False)


def test_packing_in_inference_mode(device):
    results = []
    for place in (device, "cpu"):
        with torch.inference_mode():
            rows = [torch.arange(n, 2 * n).to(place) for n in (2, 4, 1)]
            packed = pack_sequence(rows, enforce_sorted=False)
            results.append([*packed, *pad_packed_sequence(packed)])
    assert_close(*results, check_device=False)


@pytest.mark.parametrize(
    ("shape", "lengths"), [((3, 2), [2, 3]), ((3, 2), [2, 0]), ((3, 2), [2]), ((3, 2, 0), [2, 1])]
)
def test_bad_lengths_raise_the_cpus_error(shape, lengths, device):
    messages = []
    for place in (device, "cpu"):
        with pytest.raises(RuntimeError) as caught:
            pack_padded_sequence(sample(*shape).to(place), lengths)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
