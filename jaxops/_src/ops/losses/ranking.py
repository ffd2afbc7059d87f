"""Losses that compare two scores."""

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import chain, public
from jaxops._src.ops.elementwise import entry_by_entry
from jaxops._src.ops.losses.reduction import Reduction, reduce_losses


def _rank_value(a: Array, b: Array, margin: Array) -> Array:
    # The scores meet first, or large ones would swallow the margin. Written as `margin + (b - a)`,
    # XLA would add a constant `b` to the margin all the same.
    shortfall = margin - (a - b)
    return jnp.where(shortfall <= 0, 0, shortfall)


def _rank_backward(g: Array, a: Array, b: Array, margin: Array) -> tuple[Array, Array, Array]:
    active = chain(g, jnp.sign(_rank_value(a, b, margin)))
    return -active, active, active


_rank = entry_by_entry(_rank_value, _rank_backward, data=2, loss=True)


@public
def pairwise_rank_loss(
    positive: ArrayLike,
    negative: ArrayLike,
    margin: ArrayLike = 1.0,
    *,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """The hinge on two scores: `max(0, margin - positive + negative)`.

    Where the loss is above 0 the derivatives are -1 for `positive`, and 1 for `negative` and
    `margin`. Exactly at the margin they are 0.

    Args:
        positive: The scores that should be higher. For distances, pass their negatives.
        negative: The scores that should be lower; the two broadcast against each other.
        margin: The lead that costs nothing. It broadcasts to the loss and may be learned.
        where: Selects the pairs that count.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected pairs.

    See also:
        `softmax_contrastive_loss`

    Examples:
        >>> print(jaxops.pairwise_rank_loss([3.0, 1.5, 0.0], 1.0))
        [0.  0.5 2. ]
    """
    op = "pairwise_rank_loss"
    a, b, shape = check.pair(op, positive, negative, ("positive", "negative"))
    margin = check.fitting(op, "margin", margin, shape)
    mask = check.mask(op, where, shape)
    return reduce_losses(op, _rank(a, b, margin, where=mask), mask, reduction)
