"""Twenty steps of diffusers' samplers take a few compiles, and give the CPU's sample."""

import pytest
import torch
import torch_xla

from counters import compiles

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]


def sample(scheduler, where, width, syncs):
    source = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(width, width, generator=source).to(where) for _ in range(2))
    scheduler.set_timesteps(20, device=where)
    for t in scheduler.timesteps:
        x = scheduler.step((x @ weight / 4).tanh() + t / 1000, t, x, generator=source).prev_sample
        if syncs:
            torch_xla.sync()
    assert scheduler.timesteps.device == x.device
    return x.cpu()


@pytest.mark.parametrize("syncs", [True, False])
@pytest.mark.parametrize("name", ["DDPMScheduler", "FlowMatchEulerDiscreteScheduler"])
def test_twenty_steps(device, name, syncs):
    kind, width = getattr(pytest.importorskip("diffusers"), name), 3 + syncs
    want = sample(kind(), "cpu", width, syncs)
    before = compiles()
    got = sample(kind(), device, width, syncs)
    assert compiles() - before <= 6
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_ddpm_with_its_coefficients_on_the_device(device):
    """`add_noise` moves them there."""

    def run(where):
        scheduler = pytest.importorskip("diffusers").DDPMScheduler()
        x = torch.ones(1).to(where)
        scheduler.add_noise(x, x, torch.tensor([3]).to(where))
        return sample(scheduler, where, 5, syncs=True)

    want, before = run("cpu"), compiles()
    torch.testing.assert_close(run(device), want, rtol=1e-4, atol=1e-4)
    assert compiles() - before <= 6
