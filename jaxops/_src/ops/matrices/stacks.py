"""What the ops on stacks of matrices share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import one_or_nan
from jaxops._src.core.dtypes import float_type, widen
from jaxops._src.core.sharding import layout, shard_like


def check_matrices(op: str, a: Any, *, square: str = "") -> Array:
    """A stack of matrices. `square` says why they must be square, if they must."""
    a = check.real(op, "a", a)
    shape = check.shape_of(a)
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        expected = f"(..., n, n) {square}" if square else "(..., rows, columns)"
        raise ValueError(f"{op}: `a` must have shape {expected}, got {shape}")
    return jnp.asarray(a)


def product(*matrices: Array) -> Array:
    """In full precision, which is not the default on accelerators."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def symmetric(a: Array) -> Array:
    """The symmetric part."""
    return a / 2 + a.mT / 2


def whole(a: Array) -> Array:
    """In the dtype to compute in, and with no matrix split over devices."""
    if any(layout(a)[-2:]):
        a = jax.reshard(a, jax.typeof(a).sharding.update(spec=PartitionSpec(*layout(a)[:-2])))
    return widen(a)


def decomposable(a: Array) -> tuple[Array, Array]:
    """Whole matrices, and a factor of 1 for each; but zeros and NaN for one that is not finite.

    LAPACK may never return from such a matrix.
    """
    a = whole(a)
    finite = jnp.isfinite(a).all((-2, -1), keepdims=True)
    return jnp.where(finite, a, 0), one_or_nan(finite, a)


def like(y: Array, a: Array) -> Array:
    """A result, with the dtype and the sharding of the argument."""
    return shard_like(y.astype(float_type(a)), a)
