"""All pairs of two sets of points from their differences, mostly in a loop over the features."""

import functools
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_sqrt
from jaxops._src.numerics.lengths import power_of_two

_BLOCK = 16  # features added to the N × M sums in one pass over them
_GROUP = 64  # blocks that share a running sum; in a longer one the rounding errors add up

_recomputed = partial(jax.checkpoint, prevent_cse=False)  # or second derivatives keep every step


def _columns(x: Array) -> Array:
    """Points `(..., N, D)` as features `(D, ..., N)`."""
    return jnp.moveaxis(x, -1, 0)


def _gaps(a: Array, b: Array) -> Array:
    """All differences of one feature."""
    return a[..., :, None] - b[..., None, :]


def sum_over_features(term: Callable[[Array], Array], a: Array, b: Array) -> Array:
    """`Σ term(a - b)` for each pair, where `term(0)` is 0."""
    size = max(1, min(_BLOCK, a.shape[-1]))
    count = -(-a.shape[-1] // size)
    groups = 1 if count <= _GROUP else math.isqrt(count)
    shape = (groups, -(-count // groups), size)

    def blocks(x: Array) -> Array:
        x = jnp.pad(_columns(x), [(0, math.prod(shape) - x.shape[-1])] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(*shape, *x.shape[1:])

    def add_up(part: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
        step = _recomputed(lambda total, pair: (total + part(*pair), None))
        return lax.scan(step, zeros, (a, b))[0]

    def block(a: Array, b: Array) -> Array:
        return functools.reduce(jnp.add, (term(_gaps(a[k], b[k])) for k in range(size)))

    zeros = jnp.zeros_like(_gaps(a.sum(-1), b.sum(-1)))
    return add_up(partial(add_up, block), blocks(a), blocks(b))


def _lift(x: Array) -> Array:
    """For each vector, the power of two that takes it to about 2⁴⁸, where no square underflows."""
    magnitudes = jnp.where(jnp.isfinite(x), jnp.abs(lax.stop_gradient(x)), 0)
    _, exponent = jnp.frexp(jnp.maximum(magnitudes.max(-1, initial=0), jnp.finfo(x.dtype).tiny))
    reach = jnp.finfo(x.dtype).maxexp - 8
    return power_of_two(jnp.minimum(48 - exponent, reach), x.dtype)


def euclidean(a: Array, b: Array) -> Array:
    """The distances. Each pair has its own scale, so a huge point spoils no other."""
    factor = jnp.minimum(_lift(a)[..., :, None], _lift(b)[..., None, :])
    return safe_sqrt(sum_over_features(lambda d: jnp.square(d * factor), a, b)) / factor


def lengths(d: Array) -> Array:
    """The lengths of the differences of chosen pairs, with the axis of the features kept."""
    factor = _lift(d)[..., None]
    return safe_sqrt(jnp.square(d * factor).sum(-1, keepdims=True)) / factor


def sum_over_pairs(pull: Callable[[Array], Array], a: Array, b: Array) -> tuple[Array, Array]:
    """`Σ pull(a - b)` over the points of `b`, and its negative over those of `a`."""

    @_recomputed
    def feature(columns: tuple[Array, Array]) -> tuple[Array, Array]:
        forces = pull(_gaps(*columns))
        return forces.sum(-1), -forces.sum(-2)

    da, db = lax.map(feature, (_columns(a), _columns(b)))
    return jnp.moveaxis(da, 0, -1), jnp.moveaxis(db, 0, -1)


def _differences(a: Array, b: Array) -> Array:
    return a[..., :, None, :] - b[..., None, :, :]


def cityblock(a: Array, b: Array) -> Array:
    """`Σ abs(a - b)` for each pair."""
    return platform.if_fused(
        lambda: jnp.abs(_differences(a, b)).sum(-1), lambda: sum_over_features(jnp.abs, a, b)
    )


def cityblock_backward(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The cotangents of the arguments of `cityblock`."""

    @_recomputed
    def at_once() -> tuple[Array, Array]:
        forces = chain(g[..., None], jnp.sign(_differences(a, b)))
        return forces.sum(-2), -forces.sum(-3)

    return platform.if_fused(at_once, lambda: sum_over_pairs(lambda d: chain(g, jnp.sign(d)), a, b))
