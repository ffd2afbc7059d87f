"""Which event made each NaN or inf of an array, and how that passes through one primitive."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxops._src.debugging.places import Place

Mask = NDArray[np.bool_]

_FILLS = (0.5, 2.0)  # one of them lies in the domain of every elementary function
# With a bad operand, these add nothing of their own. The first kind only moves entries. The second
# cannot be probed, since a matrix that is filled with one number is singular.
_HEIRS = (
    *("broadcast_in_dim", "concatenate", "reshape", "select_n", "slice", "squeeze", "transpose"),
    *("cholesky", "custom_linear_solve", "lu", "qr", "svd", "triangular_solve"),
)


@dataclass(eq=False)
class Event:
    """The making of some NaNs, or of some infinities."""

    place: Place
    primitive: str
    """A primitive's name, or `"input"` or `"constant"`."""
    result: Any
    """The first bad entry, at `index`."""
    index: tuple[int, ...]
    operands: tuple[Any, ...] = ()
    name: str = ""
    """Which input it is."""
    serial: int = field(default_factory=itertools.count().__next__)


class Trail(NamedTuple):
    """What has happened to some bad entries so far."""

    origin: Event
    to_nan: Event | None = None
    """What turned the origin's inf into NaN."""
    backward: bool = False
    """Whether they have entered a backward pass."""

    @property
    def is_nan(self) -> bool:
        """Whether the entries are NaN by now."""
        return self.to_nan is not None or bool(np.isnan(self.origin.result))

    @property
    def culprit(self) -> Event:
        """The origin, unless that is an infinity on purpose, such as a mask."""
        given, result = self.origin.primitive, self.origin.result
        meant = given == "constant" or (given == "input" and result == -np.inf)
        return self.to_nan if meant and self.to_nan else self.origin


class Value(NamedTuple):
    """An array, and the trail of each of its bad entries."""

    array: Any
    blame: dict[Trail, Mask]


def bad_entries(x: Any) -> Mask | None:
    """Where `x` is NaN or infinite; `None` if nowhere."""
    if not jnp.issubdtype(getattr(jax.typeof(x), "dtype", bool), jnp.inexact):
        return None
    finite = np.isfinite(np.asarray(x))
    if finite.all():
        return None
    return np.asarray(~finite) if finite.any() else np.broadcast_to(True, finite.shape)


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


def _event(place: Place, primitive: str, y: Any, mask: Mask, operands: Sequence[Any]) -> Event:
    index = _first(mask)
    lined_up = () if primitive in ("dot_general", "conv_general_dilated") else mask.shape
    found = (_operand_at(jnp.asarray(x), index[: len(lined_up)], lined_up) for x in operands)
    return Event(place, primitive, np.asarray(y)[index], index, tuple(found))


def fresh(
    place: Place, primitive: str, y: Any, mask: Mask | None, operands: Sequence[Any] = ()
) -> dict[Trail, Mask]:
    """The blame for entries that have no earlier cause."""
    if mask is None or not mask.any():
        return {}
    nan = np.isnan(np.asarray(y))
    kinds = [kind for kind in (mask & nan, mask & ~nan) if kind.any()]
    return {
        Trail(_event(place, primitive, y, kind, operands), None, place.backward): kind
        for kind in kinds
    }


def entering_backward(value: Value) -> Value:
    """The value, as a step of the backward pass reads it."""
    blame: dict[Trail, Mask] = {}
    for trail, mask in value.blame.items():
        trail = trail._replace(backward=True)
        blame[trail] = blame[trail] | mask if trail in blame else mask
    return Value(value.array, blame)


def _only(value: Value, kept: Trail | None, fill: float) -> Any:
    """The array, with a harmless number for the bad entries of all other trails."""
    others = [mask for trail, mask in value.blame.items() if trail != kept]
    if not others:
        return value.array
    x = np.array(value.array)
    for mask in others:
        x[mask] = fill
    committed = isinstance(value.array, jax.Array) and value.array.committed
    return jax.device_put(x, value.array.sharding if committed else None)


def _unexplained(mask: Mask, inputs: Sequence[Value], primitive: str) -> Mask:
    """The bad entries of a result that may be new. Only they need a probe."""
    if primitive in _HEIRS and any(x.blame for x in inputs):
        return np.zeros((), bool)
    for nan in (nan for x in inputs for trail, nan in x.blame.items() if trail.is_nan):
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
    arrays = [x.array for x in inputs]
    results = compute(*arrays)
    left = {i: mask for i, y in enumerate(results) if (mask := bad_entries(y)) is not None}
    values = [Value(y, {}) for y in results]
    trails = sorted(
        {t for x in inputs for t in x.blame},
        key=lambda t: (not t.is_nan, t.origin.serial, t.backward),
    )

    def still_bad(masks: dict[int, Mask], kept: Trail | None, fill: float) -> dict[int, Mask]:
        if not masks:
            return {}
        probed = compute(*(_only(x, kept, fill) for x in inputs))
        found = ((i, bad_entries(probed[i])) for i in masks)
        both = {i: masks[i] & mask for i, mask in found if mask is not None}
        return {i: mask for i, mask in both.items() if mask.any()}

    def settle(i: int, mask: Mask, blame: dict[Trail, Mask]) -> None:
        values[i].blame.update(blame)
        if mask is left[i] or not (rest := left[i] & ~mask).any():
            del left[i]
        else:
            left[i] = rest

    def inherited(trail: Trail, y: Any, mask: Mask) -> dict[Trail, Mask]:
        if trail.is_nan or not (nan := mask & np.isnan(np.asarray(y))).any():
            return {trail: mask}
        turned = trail._replace(to_nan=_event(place, primitive, y, nan, arrays))
        return {t: m for t, m in ((turned, nan), (trail, mask & ~nan)) if m.any()}

    own = {i: _unexplained(mask, inputs, primitive) for i, mask in left.items()}
    own = {i: mask for i, mask in own.items() if mask.any()}
    for fill in _FILLS if trails else ():
        own = still_bad(own, None, fill)
    for i, mask in own.items():
        settle(i, mask, fresh(place, primitive, results[i], mask, arrays))

    for trail in trails:
        reached = dict(left) if trail is trails[-1] else still_bad(left, trail, _FILLS[0])
        for i, mask in reached.items():
            settle(i, mask, inherited(trail, results[i], mask))
    return values
