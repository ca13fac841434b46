"""Architectures from transformers, shrunk, moved with `.to(device)` and run as they come.

A cell is one architecture of models.txt: its loss and every parameter's gradient.
"""

import copy
import math
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...support.architectures import model_and_inputs
from ..cells import Column, Trial
from ..placement import Place, device_of, placed, unmoved

ARCHITECTURES = Path(__file__).with_name("models.txt").read_text().split()


def trials(name: str, rng: random.Random) -> Iterator[Trial]:
    model, inputs = model_and_inputs(name)
    loss, gradients = _loss_and_gradients(model, inputs, unmoved)
    # Each gradient is judged at its size on the CPU, unless that is so small as to be rounding.
    sizes = torch.stack([gradient.abs().max() for gradient in gradients.values()])
    if not (loss.isfinite() and 0 < sizes.max() < math.inf):
        raise ValueError(f"the CPU's gradients of {name} give no scale to judge by")
    scales = dict(zip(gradients, sizes.clamp(min=sizes.max() / 100), strict=True))
    yield Trial("tied weights", torch.float32, partial(_count_parameters, model))
    yield Trial("loss and gradients", torch.float32, partial(_scaled, scales, model, inputs))


def _count_parameters(model: torch.nn.Module, place: Place) -> int:
    return len(list(copy.deepcopy(model).to(device_of(place)).parameters()))


def _scaled(scales: dict, model: torch.nn.Module, inputs: dict, place: Place) -> Any:
    loss, gradients = _loss_and_gradients(model, inputs, place)
    return loss, [gradient / scales.get(name, 1) for name, gradient in gradients.items()]


def _loss_and_gradients(model: torch.nn.Module, inputs: dict, place: Place) -> Any:
    moved = copy.deepcopy(model).to(device_of(place))
    loss = moved(**placed(inputs, place)).loss
    loss.backward()
    found = {name: moved.get_parameter(name).grad for name, _ in model.named_parameters()}
    flat = {name: g.flatten() for name, g in found.items() if g is not None and g.numel()}
    together = torch.cat([loss.detach().reshape(1), *flat.values()]).cpu()  # one execution
    gradients = together[1:].split([len(gradient) for gradient in flat.values()])
    return together[0], dict(zip(flat, gradients, strict=True))


COLUMNS = {"train": Column({name: name for name in ARCHITECTURES}, trials)}
