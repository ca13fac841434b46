"""Programs on other libraries, run as they come. A cell is one program of `libraries/`.

Its column is the library that it is about, which the start of its name tells.
"""

import gc
import importlib
import inspect
import pkgutil
import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .. import libraries
from ..cells import Column, Trial
from ..placement import Place, device_of, on_host, unmoved

Program = Callable[[torch.device], Any]

# By distribution, how the names of its programs start. The first that fits counts.
LIBRARIES = {
    "accelerate": "accelerat",
    "diffusers": "diffusers",
    "lightning": "lightning",
    "peft": "peft|lora|pissa",
    "safetensors": "safetensors",
    "sentence-transformers": "sentence",
    "timm": "timm",
    "torch_geometric": "geometric",
    "torchaudio": "audio",
    "torchmetrics": "metrics",
    "torchvision": "vision",
    "trl": "trl|sft|dpo|grpo",
    "transformers": "",
}
# These programs have no edge values, so they are held closer than the operators are.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def trials(program: Program, rng: random.Random) -> Iterator[Trial]:
    on_cpu = on_host(program(torch.device("cpu")))  # here, an error cannot pass for a refusal
    yield Trial("results", torch.float32, partial(_results, program, on_cpu), tolerances=TOLERANCE)


def _results(program: Program, on_cpu: list[Any], place: Place) -> Any:
    if place is unmoved:
        return on_cpu
    gc.collect()  # or what a failed program left would join this one's graph
    return program(device_of(place))


def _programs() -> Iterator[tuple[str, Program]]:
    for found in pkgutil.iter_modules(libraries.__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f".{found.name}", libraries.__name__)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                yield name, function


def _columns() -> dict[str, Column]:
    by_library = {library: {} for library in LIBRARIES}
    for name, program in _programs():
        library = next(library for library, start in LIBRARIES.items() if re.match(start, name))
        by_library[library][name] = program
    return {library: Column(programs, trials) for library, programs in by_library.items()}


COLUMNS = _columns()
