"""The `reduction=` of the losses."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import masked, one_or_nan, with_rank
from jaxops._src.core.rule import compiled
from jaxops._src.numerics.guarded import safe_div

Reduction = Literal["none", "sum", "mean"]


def check_reduction(op: str, reduction: Any) -> str:
    """A known `reduction=`."""
    return check.option(op, "reduction", reduction, get_args(Reduction))


def mean_factor(losses: Array, where: Array | None, weights: Array | None = None) -> Array:
    """One over the number (or the weight) of the selected losses, or 0 if there are none.

    Weights of both signs that cancel have no mean, and give NaN.
    """
    if weights is None:
        return safe_div(1.0, masked(jnp.ones_like(losses), where).sum())
    shares = masked(jnp.ones_like(losses) * with_rank(weights, losses.ndim), where)
    total = shares.sum()
    return safe_div(1.0, total) * one_or_nan((total != 0) | ~shares.any(), total)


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
