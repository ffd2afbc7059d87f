"""Workarounds for one compiler that are needed below `numerics.platform`, which has the rest."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import Axes


def any_flag(flags: Array, axes: Axes) -> Array:
    """`any`, with the axes kept. XLA:CPU finds the largest byte several times as fast."""
    return lax.platform_dependent(
        cpu=lambda: flags.astype(jnp.uint8).max(axes, keepdims=True, initial=0) > 0,
        default=lambda: flags.any(axes, keepdims=True),
    )
