"""Two identities that steer which steps XLA:CPU fuses into one pass over memory."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def reread(operands: T, after: Array | None = None) -> T:
    """The same arrays, as the input of a separate pass over memory.

    When two passes start with the same steps (a cast, a subtraction of the mean), XLA:CPU
    merges those steps and writes their result to a temporary array, which costs more than
    doing them twice. The barrier keeps the passes apart; `after`, a result of the pass
    before, keeps equal barriers apart. Other backends fuse such passes, and get no barrier.
    """
    if jax.default_backend() != "cpu":
        return operands
    return lax.optimization_barrier((operands, after))[0]


def seal(x: Array) -> Array:
    """The same array, kept out of the fusion of a neighbouring sum.

    A reduction on XLA:CPU absorbs the arithmetic around it, and has every value that this
    arithmetic shares written to memory. It stops at a rounding, even at one to the
    precision that `x` already has.
    """
    limits = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, limits.nexp, limits.nmant)
