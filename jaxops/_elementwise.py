"""The frame of every elementwise op: widen, broadcast, mask, and round once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._arrays import float_type, masked, wide_type, widen, with_rank
from jaxops._autodiff import chain, differentiable
from jaxops._fusion import reread, seal

_HARMLESS = 0.5  # stands in for masked operands; it lies inside every op's domain


def elementwise(
    value: Callable[..., Array],
    backward: Callable[..., Sequence[Array]],
    *,
    data: int = 1,
    loss: bool = False,
) -> Callable[..., Array]:
    """Builds an op that is called as `op(where, *operands, **options)`.

    Args:
        value: `(*operands, **options) -> y`, on operands of one wide dtype and one rank.
        backward: `(g, *operands, **options) -> cotangents`, one for each operand.
        data: how many leading operands decide the result's dtype; the rest are parameters.
        loss: whether the result stays in the wide dtype.
    """

    def prepare(where: Array | None, operands: Sequence[Array]) -> list[Array]:
        dtype, ndim = wide_type(*operands[:data]), max(x.ndim for x in operands)
        return [masked(with_rank(x.astype(dtype), ndim), where, _HARMLESS) for x in operands]

    def forward(where: Array | None, *operands: Array, **options: Any) -> tuple[Array, None]:
        y = masked(seal(value(*prepare(where, operands), **options)), where)
        return y if loss else y.astype(float_type(*operands[:data])), None

    def pull_back(
        g: Array, _: None, where: Array | None, *operands: Array, **options: Any
    ) -> list[Array | None]:
        # Half-precision data would share a float32 copy of itself with the forward pass.
        operands = tuple(reread(x) if x.ndim and x.dtype.itemsize < 4 else x for x in operands)
        cotangents = backward(masked(widen(g), where), *prepare(where, operands), **options)
        return [None, *cotangents]

    return differentiable(forward, pull_back)


def gate(g: Array, on: Array, off: Array) -> Array:
    """`g` where `on`, 0 where `off`, and NaN where neither holds: a comparison met a NaN.

    This selects, so an infinite cotangent does not turn the closed side into NaN.
    """
    return jnp.where(off, 0, chain(g, jnp.where(on | off, jnp.ones_like(g), jnp.nan)))
