"""The frame of every elementwise op: widen, broadcast, mask, and round once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked, with_rank
from jaxops._src.core.dtypes import float_type, wide_type, widen
from jaxops._src.core.rule import Backward, chain, differentiable
from jaxops._src.numerics import platform

_HARMLESS = 0.5  # stands in for masked operands; it lies inside every op's domain


def entry_by_entry(
    value: Callable[..., Array],
    backward: Backward,
    *,
    data: int = 1,
    loss: bool = False,
) -> Callable[..., Array]:
    """Builds an op that is called as `op(*operands, where=None, **options)`.

    Args:
        value: `(*operands, **options) -> y`, on operands of one wide dtype and one rank.
        backward: `(g, *operands, **options) -> cotangents`, one for each operand.
        data: how many leading operands decide the result's dtype; the rest are parameters.
        loss: whether the result stays in the wide dtype.
    """

    def prepare(operands: Sequence[Any], where: Array | None) -> Any:
        dtype = wide_type(*jax.tree.leaves(operands[:data]))
        ndim = max(x.ndim for x in jax.tree.leaves(operands))
        return jax.tree.map(
            lambda x: masked(with_rank(x.astype(dtype), ndim), where, _HARMLESS), operands
        )

    def forward(*operands: Any, where: Array | None = None, **options: Any) -> tuple[Array, None]:
        y = masked(platform.seal(value(*prepare(operands, where), **options)), where)
        return y if loss else y.astype(float_type(*operands[:data])), None

    def pull_back(
        g: Array, _: None, *operands: Any, where: Array | None = None, **options: Any
    ) -> Sequence[Any]:
        # Half-precision data would share a float32 copy of itself with the forward pass.
        operands = jax.tree.map(
            lambda x: platform.reread(x) if x.ndim and x.dtype.itemsize < 4 else x, operands
        )
        return backward(masked(widen(g), where), *prepare(operands, where), **options)

    return differentiable(forward, pull_back, reads_all=True)


def elementwise(
    value: Callable[..., Array], *derivatives: Callable[..., Array]
) -> Callable[..., Array]:
    """The same, for an op whose rule multiplies the cotangent by a derivative for each operand."""

    def backward(g: Array, *operands: Array, **options: Any) -> list[Array]:
        return [chain(g, derivative(*operands, **options)) for derivative in derivatives]

    return entry_by_entry(value, backward, data=len(derivatives))


def nan_where_undefined(g: Array, y: Array) -> Array:
    """`g`, with NaN where the result is NaN. A rule that only selects would hide it."""
    return chain(g, jnp.where(jnp.isnan(y), y, 1))
