"""What is private in accelerate, kernels and transformers. The caller has imported them."""

import sys
from typing import Any

CHECK_DEVICE_TYPE = "kernels._internals.layer.kernelize._validate_device_type"


def has_precision(state: Any) -> bool:
    """Whether an `AcceleratorState` has been set up. Every later one shares what it chose."""
    return "_mixed_precision" in state._shared_state


def set_precision(state: Any, precision: str) -> None:
    state._mixed_precision = precision


def reset_accelerate() -> None:
    states = sys.modules["accelerate.state"]
    states.AcceleratorState._reset_state(reset_partial_state=True)
    states.GradientState._reset_state()


def has_own_save(trainer: Any) -> bool:
    """Whether a subclass of `Trainer` says how to save, but not how to save from XLA."""
    stock = sys.modules["transformers.trainer"].Trainer

    def overrides(name: str) -> bool:
        return getattr(type(trainer), name, None) is not getattr(stock, name, None)

    return overrides("_save") and not overrides("_save_tpu")


def save_as_on_cuda(trainer: Any, folder: str) -> None:
    trainer._save(folder)
