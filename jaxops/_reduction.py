"""The `reduction=` of the losses."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array

from jaxops import _arguments as check
from jaxops._arrays import masked, ratio
from jaxops._autodiff import compiled

Reduction = Literal["none", "sum", "mean"]


def check_reduction(op: str, reduction: Any) -> str:
    """A known `reduction=`."""
    return check.option(op, "reduction", reduction, get_args(Reduction))


def mean_factor(weights: Array, where: Array | None) -> Array:
    """One over the sum of the selected weights, or 0 if nothing is selected."""
    return ratio(1.0, masked(weights, where).sum())


@compiled
def _mean(losses: Array, where: Array | None) -> Array:
    # Scaled before the sum, which could overflow where the mean does not.
    return (losses * mean_factor(jnp.ones_like(losses), where)).sum()


def reduce_losses(op: str, losses: Array, where: Array | None, reduction: Any) -> Array:
    """Reduces losses that are already 0 where the mask excludes them."""
    if check_reduction(op, reduction) == "none":
        return losses
    return losses.sum() if reduction == "sum" else _mean(losses, where)
