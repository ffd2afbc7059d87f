"""The events that make NaNs and infinities, and which of them each entry of an array is due to."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging.lineage import Lineage
from jaxops._src.debugging.places import Place

BoolArray = NDArray[np.bool_]


@dataclass(eq=False)
class Event:
    """One equation making some NaNs, or some infinities."""

    place: Place
    primitive: str
    """A primitive's name, or `"input"` or `"constant"`."""
    result: Any
    """The first bad entry, at `index`."""
    index: tuple[int, ...]
    operands: tuple[Any, ...] = ()
    feeds: tuple[Lineage, ...] = ()
    """The lineage of each operand."""
    is_elementwise: bool = True
    """Whether those entries of the operands alone give the result."""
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
    unchanged: bool = False
    """Whether they are entries of an input or a constant that have only been moved."""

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


class Blame:
    """The trail of each bad entry of an array. Its size does not grow with the number of trails."""

    def __init__(self, masks: Iterable[tuple[Trail, BoolArray]] = ()) -> None:
        self._numbers: dict[Trail, int] = {}
        self._labels: NDArray[Any] = np.zeros((), np.uint8)
        for trail, mask in masks:
            self.add(trail, mask)

    def _number(self, trail: Trail) -> NDArray[Any]:
        number = self._numbers.setdefault(trail, len(self._numbers) + 1)
        return np.array(number, np.min_scalar_type(number))

    def add(self, trail: Trail, mask: BoolArray) -> None:
        """Blames some entries on a trail."""
        if mask.all():  # this is common once a NaN has spread, and a broadcast takes no memory
            self._labels = np.broadcast_to(self._number(trail), mask.shape)
        elif mask.any():
            self._labels = np.where(mask, self._number(trail), self._labels)

    def __iter__(self) -> Iterator[Trail]:
        """The trails."""
        return iter(self._numbers)

    def __len__(self) -> int:
        """How many trails there are."""
        return len(self._numbers)

    def of(self, trails: Iterable[Trail]) -> BoolArray:
        """The entries of these trails."""
        chosen = np.zeros(len(self) + 1, bool)
        chosen[[self._numbers[trail] for trail in trails if trail in self._numbers]] = True
        if not any(self._labels.strides):
            return np.broadcast_to(chosen[self._labels.flat[0]], self._labels.shape)
        return chosen[self._labels]

    def items(self) -> Iterator[tuple[Trail, BoolArray]]:
        """Each trail with its entries."""
        return ((trail, self.of([trail])) for trail in self)

    def row(self, i: int) -> "Blame":
        """The blame of one row of the array."""
        if not self:
            return self
        trails, labels = list(self), self._labels[i]
        return Blame((trails[n - 1], labels == n) for n in np.unique(labels) if n)

    @classmethod
    def stack(cls, rows: "list[Blame]", shape: tuple[int, ...]) -> "Blame":
        """The blame of an array, from that of its rows."""
        found = cls()
        if any(rows):
            found._labels = np.zeros(shape, np.min_scalar_type(sum(map(len, rows))))
            for i, row in enumerate(rows):
                found._labels[i] = np.array([0, *map(found._number, row)])[row._labels]
        return found


class Blamed(NamedTuple):
    """An array, and what is known of its bad entries."""

    array: Any
    blame: Blame
    lineage: Lineage = Lineage()
    has_seen: frozenset[Trail] = frozenset()
    """For flags and integers, the trails in the floats that they were computed from."""


def bad_entries(x: Any) -> BoolArray | None:
    """Where `x` is NaN or infinite; `None` if nowhere."""
    if not is_inexact(jax.typeof(x)):
        return None
    finite = np.isfinite(np.asarray(x))
    if finite.all():
        return None
    return np.asarray(~finite) if finite.any() else np.broadcast_to(True, finite.shape)
