"""Neither tool raises an alarm on architectures that match the CPU."""

import copy

import pytest
import torch

import torch_bridge
from architectures import model_and_inputs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]
NAMES = "bert gpt2 llama mistral gemma3_text qwen3 olmo t5 dinov2 starcoder2"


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
