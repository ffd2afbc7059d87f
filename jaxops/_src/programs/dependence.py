"""How an array depends on the entries along one axis of a program's inputs, called its *rows*."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from jaxops._src.core.arrays import is_static

Shape = Sequence[Any]
#: The equations that lead to one, outermost first: the calls and loops around it, then itself.
Path = tuple[Any, ...]


class Cause(Enum):
    """Why an entry depends on more than its own row."""

    MIXED = auto()
    """An equation combines rows, or moves them."""
    POSITION = auto()
    """The rows meet an array that differs along them, such as an `arange`."""
    NOISE = auto()
    """The rows meet noise that one key drew for all of them."""
    COUNT = auto()
    """The rows meet a number that changes with how many they are."""


class Fault(NamedTuple):
    """The first equation that did not treat the rows singly."""

    cause: Cause
    path: Path


class Digit(NamedTuple):
    """The number `index // stride % size`, of an entry's index along an axis.

    A whole axis is one digit. A reshape can make it a part of a longer axis, or several digits.
    The axis is a name if a loop or a mesh took it from the array.
    """

    axis: Hashable
    stride: Any
    size: Any

    def overlaps(self, other: "Digit") -> bool:
        """Whether one of the two may change with the other."""
        if self.axis != other.axis or not is_static(*self[1:], *other[1:]):
            return self.axis == other.axis
        return all(a.stride % (b.stride * b.size) for a, b in ((self, other), (other, self)))


class Dependence(NamedTuple):
    """What is known of an array. By default its entries are equal, and depend on no row."""

    row: tuple[Digit, ...] = ()
    """The digits of the one row that an entry depends on, from the lowest."""
    varies: Mapping[Digit, Cause] = {}
    """Without a row, the digits with which the entries may change."""
    fault: Fault | None = None
    is_zero: bool = False
    """Whether all entries are known to be the integer 0, or false."""
    counts: Digit | None = None
    """The whole axis whose index each entry equals, as in an `arange`."""
    columns: tuple["Dependence", ...] = ()
    """For indices that were joined along their last axis, what is known of each column."""

    def moved(self, move: Callable[[Digit], Sequence[Digit] | None], path: Path) -> "Dependence":
        """With other digits in the place of each. `move` gives `None` for one that is mixed."""
        row = list(map(move, self.row))
        if self.fault or None in row:
            return Dependence(fault=self.fault or Fault(Cause.MIXED, path))
        varies = {new: cause for old, cause in self.varies.items() for new in move(old) or ()}
        counts = (self.counts and move(self.counts)) or ()
        is_whole = len(counts) == 1 and counts[0].stride == 1
        digits = _merged(digit for digits in row for digit in digits or ())
        return Dependence(digits, varies, None, self.is_zero, counts[0] if is_whole else None)

    def renamed(self, names: Mapping[Hashable, Hashable]) -> "Dependence":
        """With some of the axes under other numbers or names."""
        return self.moved(lambda x: [x._replace(axis=names.get(x.axis, x.axis))], ())

    def reshaped(self, old: Shape, new: Shape, path: Path) -> "Dependence":
        """After a reshape between static shapes."""
        found = self.moved(lambda digit: _reshaped(digit, old, new), path)
        lost = [cause for x, cause in self.varies.items() if _reshaped(x, old, new) is None]
        return found._replace(varies={**found.varies, **varying(new, lost[0])}) if lost else found


def varying(shape: Shape, cause: Cause, axes: Iterable[int] | None = None) -> dict[Digit, Cause]:
    """The `varies` of an array that differs along some axes, or along all."""
    axes = range(len(shape)) if axes is None else axes
    return {Digit(i, 1, shape[i]): cause for i in axes if shape[i] != 1}


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """Neighbours on one axis become one digit, so that equal rows have equal digits."""
    found: list[Digit] = []
    for x in digits:
        if found and (found[-1].axis, found[-1].stride * found[-1].size) == (x.axis, x.stride):
            found[-1] = found[-1]._replace(size=found[-1].size * x.size)
        else:
            found.append(x)
    return tuple(found)


def _reshaped(digit: Digit, old: Shape, new: Shape) -> list[Digit] | None:
    """A digit covers a range of strides in the flat array, and each new axis takes its part."""
    if not isinstance(digit.axis, int):
        return [digit]
    low = digit.stride * math.prod(old[digit.axis + 1 :])
    high, parts = low * digit.size, []
    for axis in reversed(range(len(new))):
        first, last = math.prod(new[axis + 1 :]), math.prod(new[axis:])
        start, stop = max(low, first), min(high, last)
        if start < stop:
            if start % first or stop % start or last % stop:
                return None
            parts.append(Digit(axis, start // first, stop // start))
    return parts


def combined(parts: Sequence[Dependence], path: Path, allowed: Cause | None = None) -> Dependence:
    """That of an elementwise function of some arrays. The `allowed` cause is no fault."""
    fault = next((x.fault for x in parts if x.fault), None)
    rows = {x.row for x in parts if x.row}
    if fault or len(rows) > 1:
        return Dependence(fault=fault or Fault(Cause.MIXED, path))
    varies = [pair for x in parts for pair in x.varies.items()]
    varies.sort(key=lambda pair: pair[1] is Cause.NOISE)  # which is the more telling cause
    if not rows:
        return Dependence(varies=dict(varies))
    row = rows.pop()
    met = [cause for x, cause in varies if cause is not allowed and any(map(x.overlaps, row))]
    return Dependence(fault=Fault(met[-1], path)) if met else Dependence(row)
