"""The `reduction=` of the losses."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import masked, with_rank
from jaxops._src.core.rule import compiled
from jaxops._src.numerics.guarded import safe_div

Reduction = Literal["none", "sum", "mean"]


def check_reduction(op: str, reduction: Any) -> str:
    """A known `reduction=`."""
    return check.option(op, "reduction", reduction, get_args(Reduction))


def mean_factor(losses: Array, where: Array | None, weights: Array | None = None) -> Array:
    """One over the number (or the weight) of the selected losses, or 0 if there are none."""
    shares = jnp.ones_like(losses)
    if weights is not None:
        shares *= with_rank(weights, losses.ndim)
    return safe_div(1.0, masked(shares, where).sum())


@compiled
def _mean(losses: Array, where: Array | None, weights: Array | None) -> Array:
    # Scaled before the sum, which could overflow where the mean does not.
    return (losses * mean_factor(losses, where, weights)).sum()


def reduce_losses(
    op: str, losses: Array, where: Array | None, reduction: Any, weights: Array | None = None
) -> Array:
    """Reduces losses that are already weighted, and 0 where the mask excludes them."""
    if check_reduction(op, reduction) == "none":
        return losses
    return losses.sum() if reduction == "sum" else _mean(losses, where, weights)
