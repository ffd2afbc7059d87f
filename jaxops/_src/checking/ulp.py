"""Measures elementwise functions in units in the last place (ulp)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]


def representable(dtype: Any, count: int = 2**16) -> Floats:
    """`count` numbers of a dtype, evenly spaced in their bits; all of a half-precision one."""
    bits = 8 * np.dtype(dtype).itemsize
    stride = max(1, 2**bits // count) | 1  # odd, so that the low bits vary too
    patterns = np.arange(min(count, 2**bits // stride), dtype=np.uint64) * np.uint64(stride)
    return patterns.astype(f"uint{bits}").view(dtype)


def as_float64(x: Any) -> Floats:
    """`x` as a NumPy array of float64. Signalling NaNs pass without a warning."""
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def value_and_derivative(fun: Callable[[Any], Any], x: Floats) -> tuple[Floats, Floats]:
    """An elementwise function and its reverse-mode derivative, jitted, in the dtype of `x`."""

    def both(x: Any) -> tuple[Any, Any]:
        y, pull_back = jax.vjp(fun, x)
        return y, pull_back(jnp.ones_like(y))[0]

    y, derivative = jax.jit(both)(x)
    return np.asarray(y), np.asarray(derivative)


def absolute_below(dtype: Any) -> float:
    """The size below which an error counts as absolute."""
    limits = jnp.finfo(dtype)
    return max(float(limits.tiny), 1e-30 if limits.bits < 64 else 0.0)


def ulp_error(found: Floats, exact: Floats, floor: Floats | float = 0.0) -> Floats:
    """How far `found` lies from `exact`, in ulp of the dtype of `found`.

    The ulp stops shrinking at `floor`, and at 1e-30 or the smallest normal number: there the
    error is absolute. A result that overflows, or is NaN, where `exact` does has error 0. Any
    other NaN has error NaN.
    """
    limits, least = jnp.finfo(found.dtype), absolute_below(found.dtype)
    with np.errstate(all="ignore"):
        size = np.clip(np.maximum(np.abs(exact), floor), least, float(limits.max))
        ulp = np.exp2(np.floor(np.log2(size))) * float(limits.eps)
        upcast, rounded = as_float64(found), as_float64(exact.astype(found.dtype))
        agree = (np.isinf(upcast) & (upcast == rounded)) | (np.isnan(upcast) & np.isnan(exact))
        return np.where(agree, 0.0, np.abs(upcast - exact) / ulp)
