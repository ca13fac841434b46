"""Eigenvalues and singular values by Jacobi's rotations, to the precision of their dtype.

XLA's own routines rotate in the same way, but stop at float32's precision.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

State = TypeVar("State")
_MAX_SWEEPS = 60
# XLA's routines take 1e-6 for zero, and square the entries. Near this size neither does harm.
_EXPONENT = 20


def rescaled(a: Array) -> tuple[Array, Array]:
    """Each matrix times a power of two that brings it near 2**20, and what `scaled_back` needs."""
    real = a.real.astype(jnp.promote_types(a.real.dtype, np.float32))
    largest = jnp.maximum(jnp.abs(real), jnp.abs(a.imag)).max((-2, -1), keepdims=True)
    is_usable = (largest > 0) & (largest < np.inf)
    shift = jnp.where(is_usable, _EXPONENT - jnp.floor(jnp.log2(largest)), 0)
    if a.dtype == np.float16:  # 2**20 is beyond it
        shift = jnp.zeros_like(shift)
    # The whole power may be out of range, so it is applied as its root, twice.
    root = jnp.power(2, jnp.floor(shift / 2)).astype(a.real.dtype)
    return a * root * root, 1 / root[..., 0]


def scaled_back(values: Array, root: Array) -> Array:
    return (values * root * root).astype(values.dtype)


def eigh(a: Array, is_lower: bool) -> tuple[Array, Array]:
    """The rising eigenvalues, and the eigenvectors, of Hermitian matrices given by one triangle."""
    size = a.shape[-1]
    below = jnp.tril(a if is_lower else a.mT.conj(), -1)
    a, root = rescaled(jnp.where(_eye(size), a.real, below + below.mT.conj()))
    a = _padded(a, size % 2, size % 2)
    diagonal, half = _eye(a.shape[-1]), a.shape[-1] // 2
    paired = jnp.eye(2 * half, k=half, dtype=bool) | jnp.eye(2 * half, k=-half, dtype=bool)
    negligible = jnp.finfo(a.dtype).eps ** 2 * _squares(a).sum((-2, -1))

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, vectors = state
        values = _diagonal(a).real
        rotation = _rotation(
            values[..., :half], values[..., half:], _diagonal(a[..., :half, half:])
        )
        a = _rotated(_rotated(a, *rotation).mT.conj(), *rotation)
        a = _paired_anew(_paired_anew(jnp.where(paired, 0, a)).mT).mT
        return a, _paired_anew(_rotated(vectors, *rotation))

    def is_unfinished(state: tuple[Array, Array]) -> Array:
        return (jnp.where(diagonal, 0, _squares(state[0])).sum((-2, -1)) > negligible).any()

    start = a, jnp.broadcast_to(diagonal, a.shape).astype(a.dtype)
    a, vectors = _sweep(step, is_unfinished, start, 2 * half)
    values = _diagonal(a).real[..., :size]
    values = jnp.where(negligible[..., None] < np.inf, values, np.nan)
    values, vectors = _sorted_by(values, vectors[..., :size, :size])
    return scaled_back(values, root), vectors


def svd(a: Array, full_matrices: bool, compute_uv: bool) -> tuple[Array, Array, Array]:
    """`u`, the falling singular values, and `vh` of real matrices. Unwanted factors are empty."""
    rows, size = a.shape[-2:]
    if rows < size:
        u, values, vh = svd(a.mT, full_matrices, compute_uv)
        return (vh.mT, values, u.mT) if compute_uv else (u, values, vh)
    a, root = rescaled(a)
    a = _padded(a, 0, size % 2)
    half, eps = a.shape[-1] // 2, jnp.finfo(a.dtype).eps
    tolerance = np.sqrt(rows) * max(float(eps), 2.0**-50)
    total = _squares(a).sum((-2, -1))[..., None]

    # The columns are rotated until they are orthogonal, and the rows of `v` below them follow.
    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        both, idle_steps = state
        left, right = both[..., :rows, :half], both[..., :rows, half:]
        p, q, product = (left * left).sum(-2), (right * right).sum(-2), (left * right).sum(-2)
        matters = jnp.abs(product) > tolerance * jnp.sqrt(p * q)
        matters &= jnp.minimum(p, q) > eps**2 * total / 16
        rotation = _rotation(p, q, jnp.where(matters, product, 0))
        return _paired_anew(_rotated(both, *rotation)), jnp.where(matters.any(), 0, idle_steps + 1)

    v = jnp.broadcast_to(_eye(2 * half), (*a.shape[:-2], 2 * half, 2 * half)).astype(a.dtype)
    start = jnp.concatenate([a, v], -2) if compute_uv else a, jnp.int32(0)
    both = _sweep(step, lambda state: state[1] < 2 * half - 1, start, 2 * half)[0][..., :size]
    values = jnp.where(total < np.inf, jnp.sqrt(_squares(both[..., :rows, :]).sum(-2)), np.nan)
    negated, both = _sorted_by(-values, both)
    values = scaled_back(-negated, root)
    if not compute_uv:
        return jnp.zeros(0, a.dtype), values, jnp.zeros(0, a.dtype)
    u = _orthonormal(both[..., :rows, :], rows if full_matrices else size)
    return u, values, both[..., rows : rows + size, :].mT


def _sweep(
    step: Callable[[State], State], is_unfinished: Callable[[State], Array], start: State, size: int
) -> State:
    """In `size - 1` steps every two columns meet, and each ends in the place where it began."""

    def sweep(counted: tuple[Array, State]) -> tuple[Array, State]:
        steps = np.int32(0), np.int32(size - 1)
        return counted[0] + 1, lax.fori_loop(*steps, lambda _, state: step(state), counted[1])

    def goes_on(counted: tuple[Array, State]) -> Array:
        return (counted[0] < _MAX_SWEEPS) & is_unfinished(counted[1])

    return lax.while_loop(goes_on, sweep, (jnp.int32(0), start))[1]


def _rotation(p: Array, q: Array, off: Array) -> tuple[Array, Array]:
    """The cosine and sine of the least rotation that makes [[p, off], [off*, q]] diagonal."""
    gap = (q - p) / 2
    reach = jnp.abs(gap) + jnp.sqrt(gap * gap + _squares(off))
    tangent = jnp.where(reach > 0, jnp.where(gap < 0, -off, off) / reach, 0)
    cosine = 1 / jnp.sqrt(1 + _squares(tangent))
    return cosine[..., None, :], (tangent * cosine)[..., None, :]


def _rotated(a: Array, cosine: Array, sine: Array) -> Array:
    """Each column of the left half turns with its fellow in the right half."""
    left, right = jnp.split(a, 2, -1)
    return jnp.concatenate([left * cosine - right * sine.conj(), left * sine + right * cosine], -1)


def _paired_anew(a: Array) -> Array:
    """The columns in their next pairs: the first stays, and the rest move round by one."""
    left, right = jnp.split(a, 2, -1)
    if a.shape[-1] == 2:
        return a
    pieces = left[..., :1], right[..., :1], left[..., 1:-1], right[..., 1:], left[..., -1:]
    return jnp.concatenate(pieces, -1)


def _orthonormal(a: Array, count: int) -> Array:
    """`count` orthonormal columns that begin with the directions of the orthogonal columns of `a`.

    Householder's reflections also give a direction to a column that is zero, or mere rounding.
    """
    rows, size = a.shape[-2:]
    row, column = jnp.arange(rows, dtype=np.int32)[:, None], jnp.arange(size, dtype=np.int32)

    def reflected(x: Array, normal: Array) -> Array:
        return x - 2 * normal * (normal * x).sum(-2, keepdims=True)

    def factor(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, normals = state
        x = jnp.where(row >= k, lax.dynamic_index_in_dim(a, k, -1), 0)
        length = jnp.sqrt(_squares(x).sum(-2, keepdims=True))
        x = jnp.where(row == k, x + jnp.where(x < 0, -length, length), x)
        normal = jnp.where(length > 0, x / jnp.sqrt(_squares(x).sum(-2, keepdims=True)), 0)
        return reflected(a, normal), jnp.where(column == k, normal, normals)

    def expand(k: Array, u: Array) -> Array:
        return reflected(u, lax.dynamic_index_in_dim(normals, size - 1 - k, -1))

    steps = np.int32(0), np.int32(size)
    triangle, normals = lax.fori_loop(*steps, factor, (a, jnp.zeros_like(a)))
    is_flipped = _padded(_diagonal(triangle[..., :size, :])[..., None, :] < 0, 0, count - size)
    signs = jnp.where(is_flipped, -1, 1).astype(a.dtype)
    return lax.fori_loop(*steps, expand, jnp.where(row == jnp.arange(count), signs, 0))


def _sorted_by(values: Array, columns: Array) -> tuple[Array, Array]:
    # Ranks by comparison, since a TPU cannot take the bits of a float64 for a key.
    index = jnp.arange(values.shape[-1], dtype=np.int32)
    others, own = values[..., None, :], values[..., :, None]
    rank = jnp.where(index < index[:, None], ~(others > own), others < own).sum(-1, dtype=np.int32)
    ranks = jnp.broadcast_to(rank[..., None, :], columns.shape)
    return lax.sort((rank, values), num_keys=1)[1], lax.sort((ranks, columns), num_keys=1)[1]


def _padded(a: Array, rows: int, columns: int) -> Array:
    return jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, rows), (0, columns)])


def _diagonal(a: Array) -> Array:
    return jnp.where(_eye(a.shape[-1]), a, 0).sum(-1)


def _eye(size: int) -> Array:
    return jnp.eye(size, dtype=bool)


def _squares(a: Array) -> Array:
    return (a * a.conj()).real
