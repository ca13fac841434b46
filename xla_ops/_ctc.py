"""Connectionist temporal classification.

A path runs through the states blank, label, blank, ..., label, blank. Probabilities are logarithms.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._jit import jitted_converting
from xla_ops._losses import Reduction, reduce_losses
from xla_ops._promotion import is_exact, widen


@jitted_converting(list | tuple, "targets", "input_lengths", "target_lengths")
def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Array:
    """The negated log-probability of all the alignments of each target. With none it is inf.

    The gradient is torch's, which is right only if `log_probs` come from `log_softmax`.

    Args:
        log_probs: `(time, batch, classes)`.
        targets: Class numbers: `(batch, longest)`, or all the targets in one row.
        input_lengths: How many steps of time each example has.
        target_lengths: How many labels each example has.
        blank: The class that stands for no label.
        reduction: "none", "sum", or "mean", which first divides by each target's length.
        zero_infinity: Whether an infinite loss, and its gradient, become 0.

    Returns:
        A loss for each example, or their sum or mean.

    >>> log_probs = jnp.log(jnp.full((2, 1, 2), 0.5))
    >>> loss = ctc_loss(log_probs, jnp.array([[1]]), jnp.array([2]), jnp.array([1]))
    >>> round(float(jnp.exp(-loss)), 3)
    0.75
    """
    (x,), dtype = widen(log_probs, inexact=True)
    integers = [jnp.asarray(array) for array in (targets, input_lengths, target_lengths)]
    if not all(is_exact(array.dtype) for array in integers):
        raise TypeError("ctc_loss takes integers as its targets and lengths")
    if x.ndim != 3 or not 0 <= blank < x.shape[2]:
        raise ValueError(
            "ctc_loss needs log_probs of shape (time, batch, classes) and a blank among the "
            f"classes, got {x.shape} and {blank}"
        )
    targets, *lengths = integers
    fits = targets.ndim == 1 or (targets.ndim == 2 and len(targets) == x.shape[1])
    if not fits or any(array.shape != x.shape[1:2] for array in lengths):
        shapes = ", ".join(str(array.shape) for array in integers)
        raise ValueError(f"ctc_loss needs targets and lengths for {x.shape[1]} rows, got {shapes}")
    losses = _losses(x, Paths.of(len(x), targets, lengths[0], lengths[1], blank), zero_infinity)
    if zero_infinity:
        losses = jnp.where(losses == jnp.inf, 0, losses)
    if reduction == "mean":
        losses = losses / jnp.maximum(lengths[1], 1).astype(losses.dtype)
    return reduce_losses(losses, reduction, float(losses.size)).astype(dtype)


class Paths(NamedTuple):
    """Each example's class for each state, its number of steps, and its last state."""

    classes: Array
    steps: Array
    last: Array

    @classmethod
    def of(
        cls, time: int, targets: Array, input_lengths: Array, target_lengths: Array, blank: int
    ) -> "Paths":
        lengths = target_lengths.astype(np.int32).reshape(-1, 1)
        # A target that is longer than the time has no path, so its other labels do not matter.
        width = min(targets.shape[-1], time)
        if targets.ndim == 1:
            starts = jnp.cumsum(lengths, 0, np.int32) - lengths
            targets = jnp.take(targets, starts + jnp.arange(width, dtype=np.int32), mode="clip")
        labels = targets[:, :width].astype(np.int32)
        classes = lax.pad(labels, np.int32(blank), [(0, 0, 0), (1, 1, 1)] if width else _ONE_STATE)
        return cls(classes, input_lengths.astype(np.int32).reshape(-1, 1), 2 * lengths)

    @property
    def states(self) -> Array:
        return lax.broadcasted_iota(np.int32, self.classes.shape, 1)

    def forward(self, x: Array) -> tuple[Array, Array]:
        """The losses, and how likely each state is reached at each step."""
        start = jnp.where(self.states == 0, jnp.zeros((), x.dtype), -jnp.inf)
        final, reached = self._walk(self._emitted(x), start, 1)
        ends = (jnp.where(self.states == self.last - i, final, -jnp.inf).max(1) for i in (0, 1))
        is_nan = (jnp.isnan(final) & (self.states >= self.last - 1)).any(1)
        is_nan |= ((self.classes < 0) & (self.states <= self.last)).any(1)  # padding as a label
        return jnp.where(is_nan, jnp.nan, -_log_of_sum(*ends)), reached

    def gradient(self, grad: Array, x: Array, zero_infinity: bool) -> Array:
        """The CPU's formula: each class's probability, less its share of the paths."""
        losses, reached = self.forward(x)
        emitted, loss = self._emitted(x), losses[:, None]
        end = jnp.where(self.states == self.last, jnp.zeros((), x.dtype), -jnp.inf)
        _, remaining = self._walk(emitted, end, -1)
        shares = jnp.exp(reached + remaining + loss - emitted)
        shares = jnp.where(self.states <= self.last, shares, 0)

        def by_class(shares: Array, classes: Array) -> Array:
            return jnp.zeros((len(x), x.shape[2]), x.dtype).at[:, classes].add(shares, mode="drop")

        taken = jax.vmap(by_class, (1, 0), 1)(shares, self.classes)
        undefined = ~(loss - x < jnp.inf)
        gradient = jnp.where(undefined, jnp.nan, jnp.exp(x) - taken) * grad[:, None]
        counts = jnp.arange(len(x), dtype=np.int32)[:, None, None] < self.steps
        return jnp.where(counts & ~(zero_infinity & (loss == jnp.inf)), gradient, 0)

    def _emitted(self, x: Array) -> Array:
        take = functools.partial(jnp.take, axis=1, mode="clip")
        return jax.vmap(take, (1, 0), 1)(x, self.classes)

    def _walk(self, emitted: Array, start: Array, direction: int) -> tuple[Array, Array]:
        """Go through time forwards or backwards. An example rests outside its own steps."""

        def shifted(x: Array, by: int, fill: ArrayLike) -> Array:
            wide = jnp.pad(x, [(0, 0), (2, 2)], constant_values=fill)
            return wide[:, 2 - by * direction :][:, : x.shape[1]]

        may_skip = shifted(self.classes, 2, -1) != self.classes

        def step(before: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            time, emitted = inputs
            skipping = jnp.where(may_skip, shifted(before, 2, -jnp.inf), -jnp.inf)
            after = _log_of_sum(before, shifted(before, 1, -jnp.inf), skipping) + emitted
            # At the first step only two states are open, whatever the others would emit.
            is_first = time == (0 if direction > 0 else self.steps - 1)
            is_open = self.states < 2 if direction > 0 else self.states > self.last - 2
            after = jnp.where((self.states <= self.last) & (is_open | ~is_first), after, -jnp.inf)
            after = jnp.where(time < self.steps, after, before)
            return after, after

        times = jnp.arange(len(emitted), dtype=np.int32)
        return lax.scan(step, start, (times, emitted), reverse=direction < 0)


_ONE_STATE = [(0, 0, 0), (1, 0, 0)]


def _log_of_sum(*terms: Array) -> Array:
    peak = functools.reduce(jnp.maximum, terms)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    return jnp.log(sum(jnp.exp(term - peak) for term in terms)) + peak


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _losses(x: Array, paths: Paths, zero_infinity: bool) -> Array:
    return paths.forward(x)[0]


_losses.defvjp(
    lambda x, paths, zero_infinity: (paths.forward(x)[0], (x, paths)),
    lambda zero_infinity, saved, grad: (saved[1].gradient(grad, saved[0], zero_infinity), None),
)
