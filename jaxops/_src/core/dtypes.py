"""The dtypes in which ops compute and answer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import AbstractValue

DType = np.dtype[Any]


def is_float(x: Array) -> bool:
    """Whether `x` has a real floating dtype."""
    return bool(jnp.issubdtype(jax.typeof(x).dtype, jnp.floating))


def is_inexact(aval: AbstractValue) -> bool:
    """Whether a JAX type is that of real or complex floats. A token's has no dtype."""
    return bool(jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact))


def is_key(x: object) -> bool:
    """Whether `x` is an array of random keys."""
    return isinstance(x, Array) and bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def float_type(*data: Array | None) -> DType:
    """The dtype of an op's result, under any promotion setting.

    It is the most precise floating dtype of the data. Python scalars, integers and booleans do not
    affect it; with nothing else they give JAX's default float.
    """
    floats = [jax.typeof(x) for x in data if x is not None and is_float(x)]
    dtypes = {x.dtype for x in floats if not x.weak_type} or {x.dtype for x in floats}
    if len(dtypes) > 1:
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
    return np.dtype(dtypes.pop() if dtypes else jnp.result_type(float))


def wide_type(*data: Array | None) -> DType:
    """The dtype in which an op computes: that of its result, and float32 at least."""
    dtype = float_type(*data)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(x: Array) -> Array:
    """Upcasts `x` to the dtype in which an op on it computes, which is float32 at least."""
    return x.astype(wide_type(x))


def widen_if_float(x: Array) -> Array:
    """A float in float32 at least, and any other array as it is."""
    return widen(x) if is_float(x) else x
