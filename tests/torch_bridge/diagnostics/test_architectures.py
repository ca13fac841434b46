"""Neither tool raises an alarm on architectures that match the CPU.

Each takes over a minute, so CI runs one. `ARCHITECTURES="bert gpt2 t5"` chooses others.
"""

import copy
import os

import pytest
import torch

import torch_bridge
from architectures import model_and_inputs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]
NAMES = os.environ.get("ARCHITECTURES", "llama")


@pytest.mark.parametrize("name", NAMES.split())
def test_no_alarm(name, device):
    model, inputs = model_and_inputs(name)
    report = torch_bridge.Comparison(backward=True).compare(lambda: model(**inputs).loss)
    assert report.ok, report
    assert not report.notes, report.notes

    moved = copy.deepcopy(model).to(device)
    with torch_bridge.watch_nonfinite() as watch:
        moved(**{key: torch.as_tensor(x).to(device) for key, x in inputs.items()}).loss.backward()
    assert (watch.first, watch.inherited) == (None, None)
