import pytest
import torch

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
