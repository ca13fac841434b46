"""Architectures from transformers, shrunk, moved with `.to(device)` and run as they come.

A cell is one architecture of models.txt: its loss and every parameter's gradient.
"""

import copy
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...support.architectures import model_and_inputs
from ..cells import Column, Trial
from ..placement import Place, device_of, placed

ARCHITECTURES = Path(__file__).with_name("models.txt").read_text().split()


def trials(name: str, rng: random.Random) -> Iterator[Trial]:
    run = partial(_loss_and_gradients, *model_and_inputs(name))
    yield Trial("loss and gradients", torch.float32, run)


def _loss_and_gradients(model: torch.nn.Module, inputs: dict, place: Place) -> Any:
    moved = copy.deepcopy(model).to(device_of(place))
    loss = moved(**placed(inputs, place)).loss
    loss.backward()
    gradients = [p.grad.flatten() for p in moved.parameters() if p.grad is not None]
    together = torch.cat([loss.reshape(1), *gradients]).cpu()  # one execution
    return together[0], together[1:] / together[1:].abs().max()


COLUMNS = {"train": Column({name: name for name in ARCHITECTURES}, trials)}
