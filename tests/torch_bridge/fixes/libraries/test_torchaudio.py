"""Recursive filters on the device, beside the same on the CPU."""

import pytest
import torch
from torch_xla.debug import metrics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]


@pytest.fixture(scope="module")
def functional():
    import torchaudio

    return torchaudio.functional


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "filters"), [((40,), (3,)), ((3, 2, 9), (2, 5)), ((2, 2), (4,)), ((2, 5), (1,))]
)
def test_lfilter_and_its_gradients(shape, filters, dtype, functional, device):
    torch.manual_seed(0)
    wave, a, b = (torch.rand(size, dtype=dtype) - 0.5 for size in (shape, filters, filters))
    a[..., 0] = 2

    def run(where):
        inputs = [x.to(where, copy=True).requires_grad_() for x in (wave, a, b)]
        result = functional.lfilter(*inputs, clamp=False)
        return [x.cpu() for x in (result, *torch.autograd.grad(result.sin().sum(), inputs))]

    metrics.clear_counters()
    torch.testing.assert_close(run(device), run("cpu"))
    assert not metrics.executed_fallback_ops()


def test_a_nan_reaches_only_later_samples_of_its_channel(functional, device):
    wave = torch.linspace(-1, 1, 16).view(8, 2).t()
    wave[0, 4] = torch.nan
    got, want = (functional.highpass_biquad(wave.to(d), 8000, 900) for d in (device, "cpu"))
    assert want.isnan().sum() == 4
    torch.testing.assert_close(got.cpu(), want, equal_nan=True)


def test_a_second_of_sound_in_inference_mode(functional, device):
    torch.manual_seed(0)
    inputs = torch.rand(16000) - 0.5, torch.tensor([1, -0.5, 0.25]), torch.tensor([0.5, 0.25, 0])
    got = torch.inference_mode()(functional.filtfilt)(*(x.to(device) for x in inputs))
    torch.testing.assert_close(got.cpu(), functional.filtfilt(*inputs))
