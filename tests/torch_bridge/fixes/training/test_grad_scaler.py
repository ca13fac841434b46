import pytest
import torch
import torch_xla
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("fixes")


def test_the_scale_follows_the_cpus_up_to_the_largest_float(device):
    def scales(place):
        scaler = torch.amp.GradScaler(place.type, init_scale=2.0**125, growth_interval=1)
        weight = torch.ones(2, device=place, requires_grad=True)
        optimizer, seen = torch.optim.SGD([weight], lr=1), []
        for slope in (0.25, 0.25, 0.25, 0.25, 4.0, 0.25):
            optimizer.zero_grad()
            scaler.scale((weight * torch.tensor([slope, 0]).to(place)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append(scaler.get_scale())
        return seen, weight.tolist()

    assert scales(device) == scales(torch.device("cpu"))


@pytest.mark.parametrize("fused", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_step_that_overflows_is_skipped(fused, device):
    def program(place):
        scaler = torch.amp.GradScaler(place.type, init_scale=3.0, growth_interval=2)
        weights = [torch.ones(size).to(place).requires_grad_() for size in (2, 3)]
        optimizer = torch.optim.AdamW(weights, lr=0.1, fused=fused)
        for slope in (0.25, torch.inf, 0.5, 2.0):
            optimizer.zero_grad()
            loss = weights[0].sum() + (weights[1] * torch.tensor([slope] * 3).to(place)).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            torch_xla.sync()
        grads = [weight.grad for weight in weights]
        return weights, grads, optimizer.state_dict()["state"], scaler.state_dict()

    assert_close(program(device), program(torch.device("cpu")), check_device=False)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, "already been called"), (torch.float16, "FP16")]
)
def test_what_torch_refuses_to_unscale(dtype, error, device):
    scaler, weight = torch.amp.GradScaler("xla"), torch.ones(2, dtype=dtype).to(device)
    optimizer = torch.optim.SGD([weight.requires_grad_()])
    scaler.scale(weight.sum()).backward()
    with pytest.raises((RuntimeError, ValueError), match=error):
        [scaler.unscale_(optimizer) for _ in range(2)]
