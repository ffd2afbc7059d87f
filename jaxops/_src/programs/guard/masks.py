"""Flags for the entries of a derivative, and how they pass through a linear primitive.

A flag of a result is set if it is set for any entry that goes into that result. Masks stay as small
as they can: one that marks whole tokens has a length of 1 along the features.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.platform import any_flag
from jaxops._src.core.sharding import is_split, layout
from jaxops._src.programs.guard import primitives
from jaxops._src.programs.jaxprs import evaluate

#: One known flag for all entries, or an array that broadcasts to its value. That has the value's
#: rank, or is a scalar.
Mask = bool | Array


def either(*masks: Mask) -> Mask:
    """Their logical or."""
    if any(x is True for x in masks):
        return True
    arrays = [x for x in masks if x is not False]
    return functools.reduce(jnp.logical_or, arrays) if arrays else False


def both(*masks: Mask) -> Mask:
    """Their logical and."""
    if any(x is False for x in masks):
        return False
    arrays = [x for x in masks if x is not True]
    return functools.reduce(jnp.logical_and, arrays) if arrays else True


def negated(mask: Mask) -> Mask:
    """Its logical not."""
    return not mask if isinstance(mask, bool) else ~mask


def is_uniform(mask: Mask) -> bool:
    """Whether it is a single flag."""
    return jnp.ndim(mask) == 0


def full(mask: Mask, x: Any) -> Array:
    """The mask with the shape of `x`, and its place on a mesh."""
    return jnp.zeros_like(x, bool) | mask


def any_along(mask: Mask, axes: Iterable[int]) -> Mask:
    """Whether any flag along the axes is set. They keep a length of 1."""
    return mask if is_uniform(mask) else any_flag(jnp.asarray(mask), tuple(axes))


def moved(mask: Mask, places: dict[int, int], x: Array) -> Mask:
    """A mask for `x` from another array's, whose axes `places` maps to those of `x`."""
    if is_uniform(mask):
        return mask
    mask = jnp.asarray(any_along(mask, (i for i in range(jnp.ndim(mask)) if i not in places)))
    shape = [1] * x.ndim
    for old, new in places.items():
        shape[new] = mask.shape[old]
    if all(n == 1 for n in shape):
        return mask.any()
    mask = lax.squeeze(mask, [i for i in range(mask.ndim) if i not in places])
    order = sorted(range(mask.ndim), key=lambda i: places[sorted(places)[i]])
    mask = lax.expand_dims(
        mask.transpose(order), [i for i in range(x.ndim) if i not in places.values()]
    )
    if not is_split(mask, x):
        return mask
    spec = (None if n == 1 else axis for n, axis in zip(shape, layout(x), strict=True))
    mesh = jax.typeof(x if is_split(x) else mask).sharding.mesh
    return jax.reshard(mask, jax.NamedSharding(mesh, jax.P(*spec)))


def _kept_axes(eqn: Any, mask: Array) -> dict[int, int] | None:
    """For a primitive that keeps whole axes of its one operand, their places in the result."""
    name, params = eqn.primitive.name, eqn.params
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name == "transpose":
        return {axis: i for i, axis in enumerate(params["permutation"])}
    if name in ("reduce_sum", "squeeze"):
        gone = params["axes" if name == "reduce_sum" else "dimensions"]
        return {axis: i for i, axis in enumerate(i for i in range(len(old)) if i not in gone)}
    if name == "fft":
        return {i: i for i in range(len(old) - len(params["fft_lengths"]))}
    if name == "reshape" and params["dimensions"] is None:
        places = {
            i: k
            for i in range(len(old))
            for k in range(len(new))
            if old[i] == new[k] != 1 and _size(old[:i]) == _size(new[:k]) and _size(old)
        }
        return places if all(n == 1 or i in places for i, n in enumerate(mask.shape)) else None
    return None


def _size(shape: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: a * b, shape, 1)


def spread(
    eqn: Any, operands: Sequence[Any], masks: Sequence[Mask], results: Sequence[Any]
) -> list[Mask]:
    """The masks of an equation's results. Where its primitive is unknown, all flags are set."""
    name = eqn.primitive.name
    # The second operand of `select_and_...` is the array whose maxima say where the entries go.
    summed = [
        i
        for i, v in enumerate(eqn.invars)
        if is_inexact(v.aval) and not (name.startswith("select_and") and i == 1)
    ]
    given = [masks[i] for i in summed]
    if name not in primitives.LINEAR | primitives.CLIPS or all(x is True for x in given):
        return [True] * len(results)
    if name in primitives.ENTRYWISE | primitives.CLIPS or all(x is False for x in given):
        return [either(*given)] * len(results)
    if name == "select_n":
        return [lax.select_n(operands[0], *(full(x, results[0]) for x in given))]
    if name in ("broadcast_in_dim", "transpose", "reduce_sum", "squeeze", "fft", "reshape"):
        if is_uniform(given[0]):
            return given
        if (places := _kept_axes(eqn, jnp.asarray(given[0]))) is not None:
            return [moved(given[0], places, results[0])]
    counts = (
        full(masks[i], x).astype(eqn.invars[i].aval.dtype) if i in summed else x
        for i, x in enumerate(operands)
    )
    return [count != 0 for count in evaluate(eqn, *counts)]
