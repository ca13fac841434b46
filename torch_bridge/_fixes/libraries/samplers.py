"""diffusers' DDPM sampler, which looks its coefficients up by the value of the timestep."""

import copy
from typing import Any

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._dispatch.libraries import Library
from torch_bridge._graph.splice import is_on_xla


def _example(x: torch.Tensor) -> torch.Tensor:
    from diffusers import DDPMScheduler

    scheduler: Any = DDPMScheduler()
    scheduler.set_timesteps(2, device=x.device)
    return scheduler.step(x[3:], scheduler.timesteps[1], x[3:].cos()).prev_sample


ddpm_step = host_op(
    "ddpm_step",
    library=Library("diffusers.schedulers.scheduling_ddpm", ">=0.43,<1"),
    dtypes=(torch.float32,),
    example=_example,
)


@ddpm_step.wrap("diffusers.schedulers.scheduling_ddpm.DDPMScheduler.step")
def _step(
    stock: Kernel, self: Any, model_output: torch.Tensor, timestep: Any, *args: Any, **kwargs: Any
) -> Any:
    """Each question that it asks of a timestep on the device is a program and a read-back."""
    is_plain = type(self).__name__ == "DDPMScheduler"  # a subclass's step may change its state
    if is_plain and not torch.compiler.is_compiling():
        if is_on_xla(self.timesteps):
            self = copy.copy(self)
            self.timesteps = passing_on(self.timesteps.cpu)()
        if is_on_xla(timestep):
            timestep = passing_on(timestep.cpu)()
    return stock(self, model_output, timestep, *args, **kwargs)
