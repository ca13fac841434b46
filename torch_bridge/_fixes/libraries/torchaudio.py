"""torchaudio's recursive filters: `lfilter`, `filtfilt`, the biquads and `loudness`."""

import importlib

import torch

from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.libraries import Library
from torch_bridge._graph.jax_op import jax_op
from xla_ops.internal import filters

_filtered = jax_op(filters.recursive_filter)


def _example(x: torch.Tensor) -> torch.Tensor:
    functional = importlib.import_module("torchaudio.functional")
    with torch.autocast(x.device.type, enabled=False):  # the CPU has no 16-bit filter
        return functional.lowpass_biquad(x[3] / 8, sample_rate=8000, cutoff_freq=1000)


lfilter = Fix(
    "lfilter",
    "torchaudio's `lfilter` and biquads raise",
    dtypes=(torch.float32, torch.float64),
    example=with_gradient(_example),
    needs=("custom_op",),  # which gives the kernel tensors that it can write to
    library=Library("torchaudio", ">=2.9,<2.10"),
)


@lfilter.wrap("torchaudio::_lfilter_core_loop")
def _core_loop(
    input_signal_windows: torch.Tensor,
    a_coeff_flipped: torch.Tensor,
    padded_output_waveform: torch.Tensor,
) -> None:
    """One loop in the graph. torchaudio's own adds ops for each sample, and slices too far."""
    delay = a_coeff_flipped.size(1) - 1
    before, output = padded_output_waveform[..., :delay], padded_output_waveform[..., delay:]
    with torch.no_grad():  # torchaudio has its own derivative
        output.copy_(_filtered(input_signal_windows, a_coeff_flipped[:, :delay], before))
