"""A run that is saved, and resumed in a new process, repeats the run that was never stopped."""

import pytest

TRAINING = """
    import os, torch, torch_bridge, torch_xla
    from torch import nn

    torch_bridge.enable()
    device = torch_xla.device()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    inputs, targets = torch.randn(8, 4).to(device), torch.randn(8, 1).to(device)
    first = 0
    if os.path.exists("saved.pt"):
        saved, first = torch.load("saved.pt", map_location=device), 2
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["host"].cpu())
        torch.xla.set_rng_state(saved["device"].cpu())
    for epoch in range(first, 4):
        if epoch == 2 and not first:
            parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            seeds = {"host": torch.get_rng_state(), "device": torch.xla.get_rng_state()}
            torch.save(parts | seeds, "saved.pt")
        order = torch.randperm(8, device=device)[torch.randperm(8)]
        for rows in order.split(4):
            optimizer.zero_grad()
            loss = (model(inputs[rows]) - targets[rows]).square().mean()
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            print(loss.item().hex())
"""


@pytest.mark.slow
def test_dropout_and_shuffling_go_on_as_they_would_have(run_python):
    whole, resumed = (run_python(TRAINING).stdout.split() for _ in range(2))
    assert len(set(whole)) == 8
    assert resumed == whole[4:]
