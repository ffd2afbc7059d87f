"""Masks over the entries of a derivative, and how they pass through a linear primitive.

A flag of a result is set if it is set for any entry that goes into that result. Masks stay as small
as they can: one that marks whole tokens has a length of 1 along the features.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.platform import any_flag
from jaxops._src.core.sharding import is_split, layout
from jaxops._src.jaxprs import primitives
from jaxops._src.jaxprs.rewriting import array_type, evaluate

#: A Python bool is one flag for all entries that is known while tracing, and costs no equation. An
#: array broadcasts to the array that it masks, and either has that one's rank or is a scalar.
Mask = bool | Array
#: The primitives that are linear in a derivative, and through which `spread` can follow its masks.
SPREADING = primitives.ENTRYWISE | primitives.MOVES | primitives.SUMS | {"fft", "select_n"}


def either(*masks: Mask) -> Mask:
    """The logical or of the masks."""
    if any(x is True for x in masks):
        return True
    arrays = [x for x in masks if x is not False]
    return functools.reduce(jnp.logical_or, arrays) if arrays else False


def both(*masks: Mask) -> Mask:
    """The logical and of the masks."""
    if any(x is False for x in masks):
        return False
    arrays = [x for x in masks if x is not True]
    return functools.reduce(jnp.logical_and, arrays) if arrays else True


def negated(mask: Mask) -> Mask:
    """The logical not of a mask."""
    return not mask if isinstance(mask, bool) else ~mask


def is_uniform(mask: Mask) -> bool:
    """Whether a mask has a single flag for all entries."""
    return jnp.ndim(mask) == 0


def full(mask: Mask, x: Any) -> Array:
    """The mask with the shape of `x`, and its sharding."""
    return jnp.zeros_like(x, bool) | mask


def any_along(mask: Mask, axes: Iterable[int]) -> Mask:
    """Whether any flag along the axes is set. Those axes keep a length of 1."""
    return mask if is_uniform(mask) else any_flag(jnp.asarray(mask), tuple(axes))


def moved(mask: Mask, axes: dict[int, int], x: Array) -> Mask:
    """Turns another array's mask into one for `x`. `axes` maps that array's axes to those of `x`.

    Any other axis of the mask is reduced with a logical or.
    """
    if is_uniform(mask):
        return mask
    mask = jnp.asarray(any_along(mask, (i for i in range(jnp.ndim(mask)) if i not in axes)))
    shape = [1] * x.ndim
    for old, new in axes.items():
        shape[new] = mask.shape[old]
    if all(n == 1 for n in shape):
        return mask.any()
    mask = lax.squeeze(mask, [i for i in range(mask.ndim) if i not in axes])
    order = sorted(range(mask.ndim), key=lambda i: axes[sorted(axes)[i]])
    mask = lax.expand_dims(
        mask.transpose(order), [i for i in range(x.ndim) if i not in axes.values()]
    )
    if not is_split(mask, x):
        return mask
    spec = (None if n == 1 else axis for n, axis in zip(shape, layout(x), strict=True))
    mesh = jax.typeof(x if is_split(x) else mask).sharding.mesh
    return jax.reshard(mask, jax.NamedSharding(mesh, jax.P(*spec)))


def _kept_axes(eqn: JaxprEqn, mask: Array) -> dict[int, int] | None:
    """Maps the axes that an equation keeps whole to those of its result, if that is enough."""
    name, params = eqn.primitive.name, eqn.params
    old, new = array_type(eqn.invars[0]).shape, array_type(eqn.outvars[0]).shape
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
        axes = {
            i: k
            for i in range(len(old))
            for k in range(len(new))
            if old[i] == new[k] != 1 and math.prod(old[:i]) == math.prod(new[:k]) and math.prod(old)
        }
        return axes if all(n == 1 or i in axes for i, n in enumerate(mask.shape)) else None
    return None


def spread(
    eqn: JaxprEqn, operands: Sequence[Any], masks: Sequence[Mask], results: Sequence[Any]
) -> list[Mask]:
    """The masks of an equation's results. If its primitive is not linear, all flags are set."""
    name = eqn.primitive.name
    # The second operand of `select_and_...` is the array whose maxima say where the entries go.
    summed = [
        i
        for i, v in enumerate(eqn.invars)
        if is_inexact(v.aval) and not (name.startswith("select_and") and i == 1)
    ]
    given = [masks[i] for i in summed]
    if name not in SPREADING | primitives.CLIPS or all(x is True for x in given):
        return [True] * len(results)
    if name in primitives.ENTRYWISE | primitives.CLIPS or all(x is False for x in given):
        return [either(*given)] * len(results)
    if name == "select_n":
        return [lax.select_n(operands[0], *(full(x, results[0]) for x in given))]
    if name in ("broadcast_in_dim", "transpose", "reduce_sum", "squeeze", "fft", "reshape"):
        if is_uniform(given[0]):
            return given
        if (axes := _kept_axes(eqn, jnp.asarray(given[0]))) is not None:
            return [moved(given[0], axes, results[0])]
    # In general, the equation itself is run on masks of zeros and ones, which it moves or adds up.
    counts = (
        full(masks[i], x).astype(array_type(eqn.invars[i]).dtype) if i in summed else x
        for i, x in enumerate(operands)
    )
    return [count != 0 for count in evaluate(eqn, *counts)]
