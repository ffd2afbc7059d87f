"""Says how an equation loses its digits, and which op or dtype keeps them."""

import itertools
from enum import Enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging.causes import OTHERS, OVERFLOWS, Words
from jaxops._src.debugging.places import Source
from jaxops._src.debugging.roundoff import Loss, as_stored, is_off
from jaxops._src.jaxprs.precision import upcast
from jaxops._src.jaxprs.primitives import CONTRACTIONS, SUMS
from jaxops._src.jaxprs.rewriting import array_type

_ADDING = ("add", "add_any", "sub")
#: A sum of fewer terms goes wrong only if they cancel.
_LONG = 32


class Kind(Enum):
    """How digits are lost, in the words that open the cause."""

    OVERFLOW = "An overflow of"
    UNDERFLOW = "An underflow of"
    CANCELLATION = "A cancellation in"
    LONG_SUM = "A long sum in"
    MAGNIFIED = "A magnified rounding error of"


_NORM = "`jaxops.l2_norm` and `jaxops.normalize` rescale their squares."
#: The ops that keep the digits, by a function that the line called. The first match counts.
KEEPING = {
    Kind.OVERFLOW: OVERFLOWS | {"norm": _NORM},
    Kind.UNDERFLOW: {
        "norm": _NORM,
        "softmax": "For the logarithm of a probability, take `jaxops.log_softmax`.",
        "logistic": "For the logarithm of a probability, take `jaxops.log_sigmoid`.",
        "exp": "`jaxops.logsumexp` and `jaxops.softmax` subtract the largest exponent first.",
    },
    Kind.CANCELLATION: {
        "elu": "`jaxops.elu` keeps the derivative in its tail.",
        "selu": "`jaxops.selu` keeps the derivative in its tail.",
        "expm1": "`jnp.exp(x) - 1` keeps the derivative far below 0, and so does `jaxops.elu`.",
        "tanh": "`jaxops.tanh` keeps the derivative in its tails.",
        "logistic": "`jaxops.sigmoid` keeps the derivative in its tails.",
        "squares": "Subtract before you square: for a variance, as `jnp.var`, `jaxops.std` and "
        "`jaxops.layer_norm` do, and for distances as `jaxops.squared_distance` does.",
    },
    Kind.LONG_SUM: {"gather": "`jaxops.embed` sums the cotangents of each row in float32."},
    Kind.MAGNIFIED: {},
}
_RANGE = {
    Kind.OVERFLOW: OTHERS["float16"],
    Kind.UNDERFLOW: "float16 loses digits below 6e-5, and ends at 6e-8: compute in float32 or in "
    "bfloat16, or scale the loss up if a cotangent is that small.",
}


class Diagnosis(NamedTuple):
    """What happened at the worst entry of a loss."""

    kind: Kind
    entry: tuple[int, ...]
    dtype: Any
    true: Any
    """The entry in float64."""
    own: Any
    """The entry in the user's dtype."""
    terms: float = 0.0
    """The size of the terms that cancel."""


def diagnose(loss: Loss) -> Diagnosis:
    """Tells the kinds apart by the entry with the largest error."""
    place, operands, _, in_float64 = loss.operation
    eqn, name = place.eqn, place.eqn.primitive.name
    worst = np.nan_to_num(np.abs(loss.errors), nan=np.inf).argmax()
    index = tuple(map(int, np.unravel_index(worst, np.shape(loss.errors))))
    true = np.asarray(loss.result.array)[index]
    own = true + loss.errors[index]
    dtype = array_type(eqn.outvars[loss.position]).dtype
    stored, limits = list(map(upcast, as_stored(eqn, operands))), jnp.finfo(dtype)

    def entry(of_floats: Any) -> Any:
        """The entry in float64, with a function applied to each float operand."""
        pairs = zip(stored, eqn.invars, strict=True)
        xs = [of_floats(x) if is_inexact(v.aval) else x for x, v in pairs]
        return np.asarray(in_float64(xs)[loss.position])[index]

    def found(kind: Kind, terms: float = 0.0) -> Diagnosis:
        # An operand may have been rounded in a coarser dtype, and upcast since.
        halves = (jnp.bfloat16, jnp.float16)
        coarser = (x for x in halves if float(jnp.finfo(x).eps) == loss.result.coarsest)
        is_earlier = abs(own - true) > 64 * float(limits.eps) * terms > 0
        at_fault = np.dtype(next(coarser, dtype)) if is_earlier else dtype
        return Diagnosis(kind, index, at_fault, true, own, terms)

    is_local = not is_off(entry(np.asarray), true)
    is_sum = name in SUMS or name in CONTRACTIONS
    if abs(true) > float(limits.max) or (is_local and not np.isfinite(own)):
        return found(Kind.OVERFLOW)
    if is_local and (abs(true) < float(limits.tiny) or (own == 0 and not is_sum)):
        return found(Kind.UNDERFLOW)
    if name in _ADDING:
        terms = max(abs(np.broadcast_to(x, np.shape(loss.errors))[index]) for x in stored)
        # Without a cancellation, an addition is off only as the last of many, as in a loop.
        return found(Kind.CANCELLATION, terms) if abs(true) < terms / 2 else found(Kind.LONG_SUM)
    if is_sum and is_local and abs(entry(np.ones_like)) >= _LONG:
        return found(Kind.LONG_SUM)
    if is_sum:
        return found(Kind.CANCELLATION, abs(entry(np.abs)) / 2)
    return found(Kind.CANCELLATION, 1) if name == "one_minus_square" else found(Kind.MAGNIFIED)


def _wider(found: Diagnosis) -> str:
    """The cure by another dtype."""
    if found.kind in _RANGE and found.dtype == jnp.float16:
        return _RANGE[found.kind]
    single = np.finfo(np.float32)
    fits = single.tiny < abs(found.true) < single.max
    is_enough = fits and abs(found.true) > 100 * single.eps * found.terms
    is_half = jnp.finfo(found.dtype).bits < 32
    dtype = "float32" if is_half and is_enough else "float64 (`jax_enable_x64`)"
    if found.kind == Kind.LONG_SUM:
        return (
            f"A sum in {dtype} keeps the digits. For a gradient, upcast the array before its use."
        )
    return f"With its operands computed in {dtype}, this line keeps more digits."


def explain(loss: Loss, found: Diagnosis, source: Source) -> Words:
    """The cause and the cure."""
    name = loss.operation.place.eqn.primitive.name
    if name == "shard_map":
        cause = f"This `shard_map`, taken as a whole, loses digits in {found.dtype}."
        return cause, "To find the line, examine the function that it maps."
    terms = f", from terms of about {found.terms:.4g}" if found.terms else ""
    gives = f"{name} gives {found.own + 0:.4g} in place of {found.true:.4g}{terms}"
    cause = f"{found.kind.value} {found.dtype}: {gives.replace('nan', 'NaN')}."
    called = {*source.called, source.function}
    if name == "sub" and any(x.has_squares for x in loss.operation.operands):
        called.add("squares")
    ops = (cure for key, cure in KEEPING[found.kind].items() if key in called and not source.op)
    return cause, " ".join([*itertools.islice(ops, 1), _wider(found)])
