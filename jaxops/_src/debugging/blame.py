"""How the blame for each NaN or inf passes through one primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.debugging.places import Place
from jaxops._src.debugging.trails import Blame, Blamed, BoolArray, Event, Trail, bad_entries
from jaxops._src.jaxprs.primitives import MIXES, MOVES, OF_MATRICES

_FILLS = (0.5, 2.0)  # one of them lies in the domain of every elementary function
#: These primitives pass an entry on as it is.
_KEEPING = MOVES | {"max", "min", "select_n"}
#: These primitives make no bad entry of their own. A cast can overflow, and a gather fill in NaN.
_HARMLESS = (MOVES | {"select_n"}) - {"convert_element_type", "gather", "reduce_precision"}


def _first(mask: BoolArray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def _operand_at(x: Any, index: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """The entry that lines up with the result's; of any other operand, the largest."""
    if jnp.issubdtype(x.dtype, jax.dtypes.extended) or x.size == 0:
        return None
    x = np.asarray(x)
    if x.ndim in (0, len(shape)) and all(n in (1, m) for n, m in zip(x.shape, shape, strict=False)):
        return np.broadcast_to(x, shape)[index].item()
    return x.flat[np.abs(x).argmax()].item()


def event(
    place: Place, primitive: str, y: Any, mask: BoolArray, operands: Sequence[Blamed]
) -> Event:
    """The event in which a primitive made the masked entries of `y`."""
    index = _first(mask)
    lined_up = () if primitive in ("dot_general", "conv_general_dilated") else mask.shape
    found = (_operand_at(jnp.asarray(x.array), index[: len(lined_up)], lined_up) for x in operands)
    feeds = tuple(x.lineage for x in operands)
    is_call = primitive.endswith(("call", "callback")) or primitive in ("guard", "shard_map")
    mixes = is_call or primitive in MIXES
    return Event(place, primitive, np.asarray(y)[index], index, tuple(found), feeds, not mixes)


def fresh(
    place: Place, primitive: str, y: Any, mask: BoolArray | None, operands: Sequence[Blamed] = ()
) -> dict[Trail, BoolArray]:
    """The trails of entries that have no earlier cause."""
    if mask is None or not mask.any():
        return {}
    nan, given = np.isnan(np.asarray(y)), primitive in ("input", "constant")
    kinds = [kind for kind in (mask & nan, mask & ~nan) if kind.any()]
    return {
        Trail(event(place, primitive, y, kind, operands), None, place.backward, given): kind
        for kind in kinds
    }


def entering_backward(value: Blamed) -> Blamed:
    """The same array, with its trails marked as having entered a backward pass."""
    if all(trail.backward for trail in value.blame):
        return value
    masks = ((trail._replace(backward=True), mask) for trail, mask in value.blame.items())
    return value._replace(blame=Blame(masks))


def _only(value: Blamed, kept: Trail | None, fill: float) -> Any:
    """The array, with a harmless number for the bad entries of all other trails."""
    others = [trail for trail in value.blame if trail != kept]
    if not others:
        return value.array
    x = np.array(value.array)
    x[value.blame.of(others)] = fill
    committed = isinstance(value.array, jax.Array) and value.array.committed
    return jax.device_put(x, value.array.sharding if committed else None)


def _spoiled_matrices(inputs: Sequence[Blamed], kept: Trail | None, ndim: int) -> BoolArray:
    """For each matrix, whether an operand holds that trail, or with `None` any trail."""
    masks = (x.blame.of(x.blame if kept is None else [kept]) for x in inputs if x.blame)
    found = np.asarray(functools.reduce(np.logical_or, (mask.any((-2, -1)) for mask in masks)))
    return found.reshape(found.shape + (1,) * (ndim - found.ndim))


def _unexplained(mask: BoolArray, inputs: Sequence[Blamed], primitive: str) -> BoolArray:
    """The bad entries of a result that may be new. Only they need a probe."""
    if not any(x.blame for x in inputs):
        return mask
    if primitive in _HARMLESS:
        return np.zeros((), bool)
    if primitive in OF_MATRICES:
        return mask & ~_spoiled_matrices(inputs, None, mask.ndim)
    for nan in (x.blame.of(trail for trail in x.blame if trail.is_nan) for x in inputs):
        if nan.shape == mask.shape:
            mask = mask & ~nan
    return mask


def apply(
    compute: Callable[..., Sequence[Any]], inputs: Sequence[Blamed], place: Place, primitive: str
) -> list[Blamed]:
    """Runs a primitive, and blames each bad entry of its results.

    To see what reaches what, the primitive runs again, with the bad entries of one trail or of
    none left in its operands. A factorization cannot be probed in that way, since a matrix that is
    filled with one number is singular. There a bad entry is taken to spoil its whole matrix.
    """
    results = compute(*(x.array for x in inputs))
    left = {i: mask for i, y in enumerate(results) if (mask := bad_entries(y)) is not None}
    values = [Blamed(y, Blame()) for y in results]
    trails = sorted(
        {t for x in inputs for t in x.blame},
        key=lambda t: (not t.is_nan, t.origin.serial, t.backward, t.unchanged),
    )

    def still_bad(
        masks: dict[int, BoolArray], kept: Trail | None, fill: float
    ) -> dict[int, BoolArray]:
        if not masks:
            return {}
        if primitive in OF_MATRICES:
            both = {i: x & _spoiled_matrices(inputs, kept, x.ndim) for i, x in masks.items()}
        else:
            probed = compute(*(_only(x, kept, fill) for x in inputs))
            found = ((i, bad_entries(probed[i])) for i in masks)
            both = {i: masks[i] & mask for i, mask in found if mask is not None}
        return {i: mask for i, mask in both.items() if mask.any()}

    def settle(i: int, mask: BoolArray, blame: dict[Trail, BoolArray]) -> None:
        for trail, entries in blame.items():
            values[i].blame.add(trail, entries)
        if mask is left[i] or not (rest := left[i] & ~mask).any():
            del left[i]
        else:
            left[i] = rest

    def inherited(trail: Trail, y: Any, mask: BoolArray) -> dict[Trail, BoolArray]:
        trail = trail._replace(unchanged=trail.unchanged and primitive in _KEEPING)
        if trail.is_nan or not (nan := mask & np.isnan(np.asarray(y))).any():
            return {trail: mask}
        turned = trail._replace(to_nan=event(place, primitive, y, nan, inputs))
        return {t: m for t, m in ((turned, nan), (trail, mask & ~nan)) if m.any()}

    own = {i: _unexplained(mask, inputs, primitive) for i, mask in left.items()}
    own = {i: mask for i, mask in own.items() if mask.any()}
    for fill in _FILLS if trails and primitive not in OF_MATRICES else ():
        own = still_bad(own, None, fill)
    for i, mask in own.items():
        settle(i, mask, fresh(place, primitive, results[i], mask, inputs))

    for trail in trails:
        reached = dict(left) if trail is trails[-1] else still_bad(left, trail, _FILLS[0])
        for i, mask in reached.items():
            settle(i, mask, inherited(trail, results[i], mask))
    return values
