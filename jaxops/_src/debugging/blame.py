"""How the blame for each NaN or inf passes through one primitive."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.debugging.places import Place
from jaxops._src.debugging.trails import Blame, Event, Mask, Trail, Value, bad_entries

_FILLS = (0.5, 2.0)  # one of them lies in the domain of every elementary function
#: With a bad operand, these add nothing of their own.
_MOVING = (
    *("broadcast_in_dim", "concatenate", "copy", "device_put", "dynamic_update_slice", "reshape"),
    *("select_n", "slice", "split", "squeeze", "transpose"),
)
#: These pass an entry on as it is.
_KEEPING = (*_MOVING, "convert_element_type", "dynamic_slice", "gather", "max", "min", "scatter")
#: These cannot be probed, since a matrix that is filled with one number is singular. Each treats
#: the matrices of a stack one by one.
_OF_MATRICES = ("cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve")
#: Nor does one entry of each operand give a result of these.
_MIXING = re.compile(
    r".*(callback|call|dot_general)|(conv_|cum|psum|reduce_(?!prec)|scatter).*|fft|guard|shard_map"
)


def _first(mask: Mask) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def _operand_at(x: Any, index: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """The entry that lines up with the result's; of any other operand, the largest."""
    if jnp.issubdtype(x.dtype, jax.dtypes.extended) or x.size == 0:
        return None
    x = np.asarray(x)
    if x.ndim in (0, len(shape)) and all(n in (1, m) for n, m in zip(x.shape, shape, strict=False)):
        return np.broadcast_to(x, shape)[index].item()
    return x.flat[np.abs(x).argmax()].item()


def event(place: Place, primitive: str, y: Any, mask: Mask, operands: Sequence[Value]) -> Event:
    """The making of some entries of `y`."""
    index = _first(mask)
    lined_up = () if primitive in ("dot_general", "conv_general_dilated") else mask.shape
    found = (_operand_at(jnp.asarray(x.array), index[: len(lined_up)], lined_up) for x in operands)
    feeds = tuple(x.lineage for x in operands)
    mixes = primitive in _OF_MATRICES or _MIXING.fullmatch(primitive)
    return Event(place, primitive, np.asarray(y)[index], index, tuple(found), feeds, not mixes)


def fresh(
    place: Place, primitive: str, y: Any, mask: Mask | None, operands: Sequence[Value] = ()
) -> dict[Trail, Mask]:
    """The trails of entries that have no earlier cause."""
    if mask is None or not mask.any():
        return {}
    nan, given = np.isnan(np.asarray(y)), primitive in ("input", "constant")
    kinds = [kind for kind in (mask & nan, mask & ~nan) if kind.any()]
    return {
        Trail(event(place, primitive, y, kind, operands), None, place.backward, given): kind
        for kind in kinds
    }


def entering_backward(value: Value) -> Value:
    """The value, as a step of the backward pass reads it."""
    if all(trail.backward for trail in value.blame):
        return value
    masks = ((trail._replace(backward=True), mask) for trail, mask in value.blame.items())
    return value._replace(blame=Blame(masks))


def _only(value: Value, kept: Trail | None, fill: float) -> Any:
    """The array, with a harmless number for the bad entries of all other trails."""
    others = [trail for trail in value.blame if trail != kept]
    if not others:
        return value.array
    x = np.array(value.array)
    x[value.blame.of(others)] = fill
    committed = isinstance(value.array, jax.Array) and value.array.committed
    return jax.device_put(x, value.array.sharding if committed else None)


def _spoiled_matrices(inputs: Sequence[Value], kept: Trail | None, ndim: int) -> Mask:
    """For each matrix, whether an operand holds that trail, or with `None` any trail."""
    masks = (x.blame.of(x.blame if kept is None else [kept]) for x in inputs if x.blame)
    found = np.asarray(functools.reduce(np.logical_or, (mask.any((-2, -1)) for mask in masks)))
    return found.reshape(found.shape + (1,) * (ndim - found.ndim))


def _unexplained(mask: Mask, inputs: Sequence[Value], primitive: str) -> Mask:
    """The bad entries of a result that may be new. Only they need a probe."""
    if not any(x.blame for x in inputs):
        return mask
    if primitive in _MOVING:
        return np.zeros((), bool)
    if primitive in _OF_MATRICES:
        return mask & ~_spoiled_matrices(inputs, None, mask.ndim)
    for nan in (x.blame.of(trail for trail in x.blame if trail.is_nan) for x in inputs):
        if nan.shape == mask.shape:
            mask = mask & ~nan
    return mask


def apply(
    compute: Callable[..., Sequence[Any]], inputs: Sequence[Value], place: Place, primitive: str
) -> list[Value]:
    """Runs a primitive, and blames each bad entry of its results.

    To see what reaches what, the primitive runs again, with the bad entries of one trail or of
    none left in its operands.
    """
    results = compute(*(x.array for x in inputs))
    left = {i: mask for i, y in enumerate(results) if (mask := bad_entries(y)) is not None}
    values = [Value(y, Blame()) for y in results]
    trails = sorted(
        {t for x in inputs for t in x.blame},
        key=lambda t: (not t.is_nan, t.origin.serial, t.backward, t.unchanged),
    )

    def still_bad(masks: dict[int, Mask], kept: Trail | None, fill: float) -> dict[int, Mask]:
        if not masks:
            return {}
        if primitive in _OF_MATRICES:
            both = {i: x & _spoiled_matrices(inputs, kept, x.ndim) for i, x in masks.items()}
        else:
            probed = compute(*(_only(x, kept, fill) for x in inputs))
            found = ((i, bad_entries(probed[i])) for i in masks)
            both = {i: masks[i] & mask for i, mask in found if mask is not None}
        return {i: mask for i, mask in both.items() if mask.any()}

    def settle(i: int, mask: Mask, blame: dict[Trail, Mask]) -> None:
        for trail, entries in blame.items():
            values[i].blame.add(trail, entries)
        if mask is left[i] or not (rest := left[i] & ~mask).any():
            del left[i]
        else:
            left[i] = rest

    def inherited(trail: Trail, y: Any, mask: Mask) -> dict[Trail, Mask]:
        trail = trail._replace(unchanged=trail.unchanged and primitive in _KEEPING)
        if trail.is_nan or not (nan := mask & np.isnan(np.asarray(y))).any():
            return {trail: mask}
        turned = trail._replace(to_nan=event(place, primitive, y, nan, inputs))
        return {t: m for t, m in ((turned, nan), (trail, mask & ~nan)) if m.any()}

    own = {i: _unexplained(mask, inputs, primitive) for i, mask in left.items()}
    own = {i: mask for i, mask in own.items() if mask.any()}
    for fill in _FILLS if trails and primitive not in _OF_MATRICES else ():
        own = still_bad(own, None, fill)
    for i, mask in own.items():
        settle(i, mask, fresh(place, primitive, results[i], mask, inputs))

    for trail in trails:
        reached = dict(left) if trail is trails[-1] else still_bad(left, trail, _FILLS[0])
        for i, mask in reached.items():
            settle(i, mask, inherited(trail, results[i], mask))
    return values
