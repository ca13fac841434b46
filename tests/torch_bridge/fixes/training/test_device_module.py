"""`torch.xla`."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

import torch_bridge


def test_a_saved_state_repeats_the_draws_after_it(device, fixes):
    def step():
        draws = torch.randperm(8, device=device), F.dropout(torch.ones(32).to(device))
        torch.xla.synchronize(device)
        return [x.tolist() for x in draws]

    step()
    saved = torch.get_device_module("xla").get_rng_state_all()
    with torch.random.fork_rng([device], device_type="xla"):
        want = [step(), step()]
    assert want[0] == step() != want[1]
    torch.xla.manual_seed(-1)
    torch.xla.set_rng_state_all(saved)
    assert [step(), step()] == want


def test_other_devices_and_states_are_refused(fixes):
    with pytest.raises(ValueError, match="expected an XLA device"):
        torch.xla.get_rng_state("cpu")
    with pytest.raises(ValueError, match="no XLA device 99"):
        torch.xla.set_device(99)
    with pytest.raises(RuntimeError, match="8 bytes"):
        torch.xla.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_own_checkpoint_replays_dropout(device, reentrant):
    with torch_bridge.enabled(only="device_module"):
        x = torch.ones(64).to(device).requires_grad_()
        y = checkpoint(F.dropout, x, use_reentrant=reentrant)
        y.sum().backward()
        assert x.grad.tolist() == y.tolist()


@pytest.mark.parametrize("by_index", [False, True])
def test_draws_are_replayed_with_no_device_type_named(device, by_index, monkeypatch):
    monkeypatch.setitem(sys.modules, "earlier", earlier := types.ModuleType("earlier"))
    earlier.set_device_states = set_device_states
    x = torch.ones(64).to(device)

    def draws(replays):
        torch.xla.manual_seed(0)
        F.dropout(x)
        devices, states = get_device_states(x)
        found = [F.dropout(x), F.dropout(x)]
        if replays:
            with torch.random.fork_rng(devices if by_index else [device]):
                earlier.set_device_states(devices, states)
                assert F.dropout(x).tolist() == found[0].tolist() != found[1].tolist()
        return F.dropout(x).tolist()

    with torch_bridge.enabled(only="device_states"):
        assert draws(replays=True) == draws(replays=False)
    assert earlier.set_device_states is set_device_states


def test_it_goes_with_the_fix_and_yields_to_the_programs_own():
    with torch_bridge.enabled():
        assert torch.get_device_module("xla") is sys.modules["torch.xla"]
    with pytest.raises(RuntimeError):
        torch.get_device_module("xla")
    with torch_bridge.enabled():
        torch._register_device_module("xla", torch_xla)
    with torch_bridge.enabled():
        assert torch.xla is torch_xla
    del torch.xla, sys.modules["torch.xla"]
