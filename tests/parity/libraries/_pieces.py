"""What the programs share: the same inputs and weights on any device, and the end of a step."""

import torch


def built(make, device):
    torch.manual_seed(0)
    return make().to(device)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def noise(device, *shape, seed=0):
    return torch.randn(shape, generator=seeded(seed)).to(device)


def integers(device, high, *shape, seed=0, dtype=torch.int64):
    return torch.randint(high, shape, generator=seeded(seed), dtype=dtype).to(device)


def sync(device):
    if torch.device(device).type == "xla":
        import torch_xla  # late, because it reads the environment that the runner sets

        torch_xla.sync()


def synced(device, *results):
    """So that one program computes them all."""
    sync(device)
    return results


def trained(device, model, loss):
    """The loss, all gradients as one vector scaled by the largest, that scale, and the buffers."""
    loss.backward()
    sync(device)
    found = [weight.grad for weight in model.parameters() if weight.grad is not None]
    gradients = torch.cat([gradient.cpu().flatten() for gradient in found])
    largest = gradients.abs().max()
    return loss, gradients / largest, largest.log(), *model.buffers()
