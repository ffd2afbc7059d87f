"""Broadcasting of shapes that are themselves arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public

_OP = "broadcast_dynamic_shape"
_MISMATCH = _OP + ": `a` and `b` must be non-negative shapes that broadcast, got {} and {}"


def _extents(name: str, value: Any) -> Any:
    x = check.as_array(_OP, name, value, "integers")
    if x.ndim != 1:
        raise ValueError(f"{_OP}: `{name}` must be a vector of extents, got shape {x.shape}")
    if not check.has_kind(x, jnp.integer) and (x.size or not isinstance(value, list | tuple)):
        raise TypeError(f"{_OP}: `{name}` must be an array of integers, got dtype {x.dtype}")
    return x


def _broadcast(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The broadcast shape and whether there is one, in NumPy or in `jax.numpy`."""
    rank = max(len(a), len(b))
    a, b = (xp.concatenate([xp.ones(rank - len(x), x.dtype), x]) for x in (a, b))
    valid = ((a == b) | (a == 1) | (b == 1)) & (a >= 0) & (b >= 0)
    return xp.where(a == 1, b, a), valid.all()


@public
def broadcast_dynamic_shape(a: ArrayLike, b: ArrayLike) -> Array:
    """The NumPy broadcast of two shapes that are given as integer vectors.

    An extent of 1 against 0 gives 0, and `[]` is the identity. The op has no gradient.

    Shapes that do not broadcast, or a negative extent, raise a `ValueError` when both are
    concrete. When one is traced, every entry of the result is -1 (all bits set), and
    `jax.experimental.checkify` reports the error.

    Args:
        a: A rank-1 array of integers. A list or tuple takes the dtype of the other argument.
        b: Another, of the same dtype. Two lists give JAX's default integer.

    Examples:
        >>> print(jaxops.broadcast_dynamic_shape([8, 1, 6, 1], [7, 1, 5]))
        [8 7 6 5]
        >>> print(jax.jit(jaxops.broadcast_dynamic_shape)(jnp.array([2, 3]), jnp.array([4])))
        [-1 -1]
    """
    shapes = {"a": _extents("a", a), "b": _extents("b", b)}
    typed = [
        jax.dtypes.canonicalize_dtype(x.dtype)
        for given, x in zip((a, b), shapes.values(), strict=True)
        if not isinstance(given, list | tuple)
    ]
    if len(set(typed)) > 1:
        raise TypeError(f"{_OP}: `a` and `b` must have one dtype, got {typed[0]} and {typed[1]}")
    dtype = typed[0] if typed else jax.dtypes.canonicalize_dtype(int)

    known = {name: check.concrete(x) for name, x in shapes.items()}
    for name, x in known.items():
        if x is not None and not check.fits(x, dtype):
            got = " and ".join(str(v.tolist()) for v in known.values() if v is not None)
            raise ValueError(f"{_OP}: the extents of `{name}` must fit {dtype}, got {got}")

    if all(x is not None for x in known.values()):
        left, right = (x.astype(dtype) for x in known.values())
        result, valid = _broadcast(np, left, right)
        if not valid:
            raise ValueError(_MISMATCH.format(left.tolist(), right.tolist()))
        return jnp.asarray(result)

    left, right = (jnp.asarray(x.astype(dtype)) for x in shapes.values())
    result, valid = _broadcast(jnp, left, right)
    from jax.experimental import checkify  # here, so that `import jaxops` does not depend on it

    checkify.debug_check(valid, _MISMATCH, left, right)
    return jnp.where(valid, result, ~jnp.zeros((), dtype))
