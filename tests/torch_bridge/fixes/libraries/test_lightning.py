"""The plugin alone. tests/parity/libraries runs it in a `Trainer`."""

import importlib
import os
import pickle

import pytest
import torch

import torch_bridge

pytestmark = pytest.mark.slow


@pytest.fixture(params=["lightning.pytorch", "lightning.fabric", "pytorch_lightning"])
def plugins(request):
    return importlib.import_module(f"{request.param}.plugins")


def dtypes(plugin, where):
    layer, x = torch.nn.Linear(2, 2).to(where), plugin.convert_input(torch.ones(2, 2).to(where))
    with plugin.forward_context():
        result = plugin.convert_module(layer)(x)
    return x.dtype, layer.weight.dtype, result.dtype, plugin.convert_output(result).dtype


def test_mixed_precision_casts_as_on_the_cpu_and_outlasts_the_fix(plugins, device):
    with torch_bridge.enabled():
        plugin = pickle.loads(pickle.dumps(plugins.XLAPrecision(precision="bf16-mixed")))
    assert plugin.precision == "bf16-mixed"
    assert "XLA_USE_BF16" not in os.environ
    assert dtypes(plugin, device) == dtypes(plugins.MixedPrecision("bf16-mixed", "cpu"), "cpu")


def test_other_precisions_are_lightnings_own(plugins, device, fixes):
    assert set(dtypes(plugins.XLAPrecision("32-true"), device)) == {torch.float32}
    with pytest.raises(ValueError, match="not supported in XLA"):
        plugins.XLAPrecision("16-mixed")
