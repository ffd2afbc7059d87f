"""Which entries of an array belong to each row, and which entries of an equation's operands do.

Any size may be a symbol of `jax.export`, so this file tests for equality and divisibility alone.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.jaxprs.axes import Groups, Period
from jaxops._src.rows.obstacles import Obstacle

Shape = tuple[int, ...]
#: The start, the limit and the stride of a slice along one axis.
Bounds = tuple[int, int, int]


def divides(divisor: Any, number: Any) -> bool:
    """Whether that is certain."""
    return number % divisor == 0


class Digit(NamedTuple):
    """The number `index // stride % size`, of an entry's index along an axis.

    Usually it is the whole index. After `x.reshape(n, k).ravel()`, the row of an entry is the digit
    with the stride `k` and the size `n`.
    """

    axis: int
    stride: int
    size: int


class Cut(NamedTuple):
    """Takes a slice along each of the leading axes."""

    bounds: tuple[Bounds, ...]

    def __call__(self, x: Array, row: Shape) -> Array:
        return lax.slice(x, *zip(*self.bounds, *((0, n, 1) for n in row), strict=True))


class Pad(NamedTuple):
    """Lengthens the leading axes with copies of their edges. Nothing uses those rows' results."""

    widths: tuple[tuple[int, int], ...]

    def __call__(self, x: Array, row: Shape) -> Array:
        return jnp.pad(x, [*self.widths, *[(0, 0)] * len(row)], "edge")


class Repeat(NamedTuple):
    """Broadcasts the leading axes, which go to some places among more."""

    shape: Shape
    places: tuple[int, ...]

    def __call__(self, x: Array, row: Shape) -> Array:
        others = range(len(self.shape), len(self.shape) + len(row))
        return lax.broadcast_in_dim(x, (*self.shape, *row), (*self.places, *others))


class Regroup(NamedTuple):
    """Reshapes the leading axes, for the next move."""

    shape: Shape

    def __call__(self, x: Array, row: Shape) -> Array:
        return x.reshape((*self.shape, *row))


Move = Cut | Pad | Repeat | Regroup


def _shape_after(move: Move, shape: Shape) -> Shape:
    if isinstance(move, Cut):
        return tuple(-((start - limit) // stride) for start, limit, stride in move.bounds)
    if isinstance(move, Pad):
        return tuple(n + sum(widths) for n, widths in zip(shape, move.widths, strict=True))
    return move.shape


def _simplified(shape: Shape, moves: Iterable[Move]) -> tuple[Move, ...]:
    """The same moves in one spelling, so that equal rows have equal views and are computed once."""
    found: list[Move] = []
    before = shape  # the shape after the moves that are kept
    for move in moves:
        after = _shape_after(move, shape)
        if not isinstance(move, Regroup) and after != shape:
            found += [Regroup(shape)] * (shape != before)
            if isinstance(move, Cut) and found and isinstance(first := found[-1], Cut):
                steps = zip(first.bounds, move.bounds, after, strict=True)
                starts = [(a + s * b, s * t, n) for (a, _, s), (b, _, t), n in steps]
                found[-1] = Cut(tuple((a, a + s * (n - 1) + 1, s) for a, s, n in starts))
            else:
                found.append(move)
            before = after
        shape = after
    return tuple(found)


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """Neighbouring digits of one axis become one."""
    found: list[Digit] = []
    for x in digits:
        if found and found[-1][:2] == (x.axis, x.stride * x.size):
            x = x._replace(size=x.size * found.pop().size)
        found.append(x)
    return tuple(found)


class View(NamedTuple):
    """How an array falls into rows.

    The entries that agree in all the digits form a row. It keeps the rank of the array, and each
    axis is shorter by the sizes of its digits. The rows lie along one leading axis for each digit,
    and the moves turn them into those that a result needs: for `x[1:]`, one cuts off the first.
    """

    digits: tuple[Digit, ...]
    moves: tuple[Move, ...] = ()

    @classmethod
    def along(cls, axes: Iterable[int], shape: Shape) -> "View":
        """The view with a row for each index along some axes."""
        return cls(tuple(Digit(i, 1, shape[i]) for i in axes))

    @classmethod
    def of(cls, digits: Sequence[Digit], moves: Iterable[Move] = ()) -> "View":
        """The view with these digits and moves, in its one spelling."""
        merged, sizes = _merged(digits), tuple(x.size for x in digits)
        return cls(merged, _simplified(tuple(x.size for x in merged), (Regroup(sizes), *moves)))

    @property
    def sizes(self) -> Shape:
        """Those of the digits."""
        return tuple(x.size for x in self.digits)

    def has(self, kind: type[Move]) -> bool:
        """Whether one of the moves is of this kind."""
        return any(isinstance(move, kind) for move in self.moves)

    def on(self, axis: int) -> list[Digit]:
        """The digits of an axis, from the lowest."""
        own = [x for x in self.digits if x.axis == axis]
        return sorted(own, key=lambda x: sum(divides(y.stride, x.stride) for y in own))

    def shifted(self, by: int) -> "View":
        """The same rows of an array with so many more leading axes."""
        return self._replace(digits=tuple(x._replace(axis=x.axis + by) for x in self.digits))

    def then(self, later: "View") -> "View":
        """An operand's view, for a result whose rows then take the moves of another view."""
        if not later.moves:
            return self
        return View.of(self.digits, (*self.moves, Regroup(later.sizes), *later.moves))

    def of_row(self, shape: Shape) -> Shape:
        """The shape of a single row."""
        return tuple(n // math.prod(x.size for x in self.on(i)) for i, n in enumerate(shape))

    def _factored(self, shape: Shape) -> tuple[Shape, list[int]]:
        """A shape of the same entries in which each digit is an axis, and those axes."""
        factors: list[int] = []
        places = {}
        for axis, length in enumerate(shape):
            for x in reversed(self.on(axis)):
                factors += [length // (x.stride * x.size)] * (length != x.stride * x.size)
                places[x], length = len(factors), x.stride
                factors.append(x.size)
            factors += [length] * (length != 1)
        return tuple(factors), [places[x] for x in self.digits]

    def rows(self, x: Array) -> Array:
        """The rows of an array, along one leading axis or several."""
        (factors, axes), row = self._factored(x.shape), self.of_row(x.shape)
        x = jnp.moveaxis(x.reshape(factors), axes, range(len(axes))).reshape((*self.sizes, *row))
        for move in self.moves:
            x = move(x, row)
        return x

    def joined(self, rows: Array, shape: Shape) -> Array:
        """The array that has these rows, in a view without moves."""
        factors, axes = self._factored(shape)
        rows = rows.reshape((*self.sizes, *(n for i, n in enumerate(factors) if i not in axes)))
        return jnp.moveaxis(rows, range(len(axes)), axes).reshape(shape)


# The functions below take the view of a result, which has no moves, and give that of an operand.


def repeated(view: View, digits: Sequence[Digit | None]) -> View | None:
    """For an operand that has some of the view's digits. `None` stands for the whole operand."""
    places = tuple(i for i, x in enumerate(digits) if x)
    own = [x for x in digits if x]
    return View.of(own, [Repeat(view.sizes, places)]) if own else None


def by_labels(
    view: View, labels: Sequence[Hashable], shape: Shape, own: Sequence[Hashable], old: Shape
) -> View | None:
    """For an operand with its `own` labels and `old` shape, as `AxisLabels` describes them."""

    def of_operand(x: Digit) -> Digit | None:
        label = labels[x.axis]
        if label is None or (
            isinstance(label, Period) and not divides(x.stride * x.size, label.length)
        ):
            raise Obstacle
        if isinstance(label, Groups) and not divides(shape[x.axis] // label.number, x.stride):
            raise Obstacle
        if label not in own or old[axis := own.index(label)] == 1 != x.size:
            return None
        stride = x.stride * old[axis] // shape[x.axis] if isinstance(label, Groups) else x.stride
        return Digit(axis, stride, x.size)

    return repeated(view, list(map(of_operand, view.digits)))


def highest_digit(view: View, axis: int, length: int) -> Digit | None:
    """The one digit of an axis, if it counts consecutive blocks of the axis."""
    own = view.on(axis)
    return own[0] if len(own) == 1 and own[0].stride * own[0].size == length else None


def before_slice(
    view: View, bounds: Sequence[Bounds], new: Shape, old: Shape
) -> tuple[View, list[Bounds]]:
    """For the operand of a slice, with the bounds that slice one of its rows.

    Rows that the slice leaves out are never computed.
    """
    digits, cuts, of_row = [], [], list(bounds)
    for x in view.digits:
        (start, limit, step), length = bounds[x.axis], old[x.axis]
        is_aligned = (
            divides(x.stride, start) and divides(x.stride, length) and 1 in (step, x.stride)
        )
        if highest_digit(view, x.axis, new[x.axis]) and is_aligned:
            first = start // x.stride
            digits.append(x._replace(size=length // x.stride))
            cuts.append((first, first + step * (x.size - 1) + 1, step))
            of_row[x.axis] = 0, x.stride, 1
        elif step == 1 and all(divides(x.stride * x.size, n) for n in (start, limit, length)):
            digits.append(x)
            cuts.append((0, x.size, 1))
            of_row[x.axis] = of_row[x.axis][0] // x.size, of_row[x.axis][1] // x.size, 1
        else:
            raise Obstacle
    return View.of(digits, [Cut(tuple(cuts))]), of_row


def before_concatenation(view: View, digit: Digit, start: int, length: int) -> View:
    """For an operand that gives so many entries along the axis of a highest digit."""
    if not divides(digit.stride, length):
        raise Obstacle
    first, size = start // digit.stride, length // digit.stride
    widths = ((first, x.size - first - size) if x == digit else (0, 0) for x in view.digits)
    digits = [x._replace(size=size) if x == digit else x for x in view.digits]
    return View.of(digits, [Pad(tuple(widths))])


def before_reshape(view: View, new: Shape, old: Shape) -> View:
    """For the operand of a reshape. Each axis takes its share of the flat array's digits."""
    flat = (Digit(0, x.stride * math.prod(new[x.axis + 1 :]), x.size) for x in view.digits)
    digits = []
    for _, low, size in _merged(flat):
        high, own = low * size, list[Digit]()
        for axis, length in enumerate(old):
            first = math.prod(old[axis + 1 :])
            last = first * length
            if size == 1 and not own and divides(first, low) and divides(low, last):
                own.append(Digit(axis, low // first, 1))
            elif length != 1 and size != 1 and not (divides(high, first) or divides(last, low)):
                start, stop = (
                    low if divides(first, low) else first,
                    high if divides(high, last) else last,
                )
                steps = (first, start), (low, start), (start, stop), (stop, last), (stop, high)
                if not all(divides(*pair) for pair in steps):
                    raise Obstacle
                own.append(Digit(axis, start // first, stop // start))
        if not own:
            raise Obstacle
        digits += own
    return View.of(digits)
