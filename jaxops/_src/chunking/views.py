"""Which entries of an array belong to each row of a loop, and which of a step's operands do."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.programs.axes import Axes, Groups, Period


class Cut(NamedTuple):
    """Takes a slice along each of the leading axes."""

    bounds: tuple[tuple[int, int, int], ...]

    def __call__(self, x: Array, rest: tuple[int, ...]) -> Array:
        return lax.slice(x, *zip(*self.bounds, *((0, n, 1) for n in rest), strict=True))


class Regroup(NamedTuple):
    """Reshapes the leading axes."""

    shape: tuple[int, ...]

    def __call__(self, x: Array, rest: tuple[int, ...]) -> Array:
        return x.reshape(*self.shape, *rest)


class Repeat(NamedTuple):
    """Broadcasts the leading axes, which go to some places among more."""

    shape: tuple[int, ...]
    places: tuple[int, ...]

    def __call__(self, x: Array, rest: tuple[int, ...]) -> Array:
        others = range(len(self.shape), len(self.shape) + len(rest))
        return lax.broadcast_in_dim(x, (*self.shape, *rest), (*self.places, *others))


class View(NamedTuple):
    """Some axes of an array, none of length 1, and the moves that turn them into the rows.

    A single row keeps the rank of its array, and has length 1 along these axes.
    """

    axes: tuple[int, ...]
    moves: tuple[Cut | Regroup | Repeat, ...] = ()

    @property
    def cuts(self) -> int:
        """How many of the moves leave entries out."""
        return sum(isinstance(move, Cut) for move in self.moves)

    def lengths(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Those of the axes."""
        return tuple(shape[i] for i in self.axes)

    def rest(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The lengths of the other axes."""
        return tuple(n for i, n in enumerate(shape) if i not in self.axes)

    def of_row(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a single row."""
        return tuple(1 if i in self.axes else n for i, n in enumerate(shape))

    def rows(self, x: Array) -> Array:
        """The rows of an array, along one leading axis or several."""
        rest, x = self.rest(x.shape), jnp.moveaxis(x, self.axes, range(len(self.axes)))
        for move in self.moves:
            x = move(x, rest)
        return x

    def joined(self, rows: Array, shape: Sequence[int]) -> Array:
        """The array that has these rows, in a view without moves."""
        rows = rows.reshape(*self.lengths(shape), *self.rest(shape))
        return jnp.moveaxis(rows, range(len(self.axes)), self.axes)


class Mixed(Exception):
    """A step does not treat the rows singly."""


def by_labels(
    signature: Axes, result: int, view: View, shape: Sequence[int], operands: Sequence[Any]
) -> list[View | None]:
    """The views of a step's operands, which have these shapes. `None` is for all of one."""
    labels = [signature.results[result][i] for i in view.axes]
    if any(label is None or isinstance(label, Groups | Period) for label in labels):
        raise Mixed

    def of_operand(own: Sequence[Any], lengths: Sequence[int]) -> View | None:
        places = [i for i, x in enumerate(labels) if x in own and lengths[own.index(x)] != 1]
        axes = tuple(own.index(labels[i]) for i in places)
        repeat = [Repeat(view.lengths(shape), tuple(places))] * (len(places) < len(labels))
        return View(axes, (*repeat, *view.moves)) if axes else None

    return list(map(of_operand, signature.operands, operands))


def before_slice(view: View, bounds: Sequence[tuple[int, int, int]], old: Sequence[int]) -> View:
    """The view of a slice's operand. Rows that the slice leaves out are never computed."""
    cut = Cut(tuple(bounds[i] for i in view.axes))
    is_whole = cut.bounds == tuple((0, n, 1) for n in view.lengths(old))
    return view if is_whole else View(view.axes, (cut, *view.moves))


def before_reshape(view: View, new: Sequence[int], old: Sequence[int]) -> View:
    """The view of a reshape's operand, where the axes of the rows are neighbours in both shapes."""
    first, last = view.axes[0], view.axes[-1]
    if list(view.axes) != [i for i in range(first, last + 1) if new[i] != 1]:
        raise Mixed
    before, count = math.prod(new[:first]), math.prod(view.lengths(new))
    inside = (
        i for i, n in enumerate(old) if n != 1 and before <= math.prod(old[:i]) < before * count
    )
    found = View(tuple(inside))
    if math.prod(found.lengths(old)) != count or math.prod(old[: found.axes[0]]) != before:
        raise Mixed
    # Equal rows must have equal views, so only a reshape that a later move needs is kept.
    moves = view.moves
    if moves and not isinstance(moves[0], Regroup):
        moves = Regroup(view.lengths(new)), *moves
    is_needless = moves and isinstance(moves[0], Regroup) and moves[0].shape == found.lengths(old)
    return View(found.axes, moves[1:] if is_needless else moves)
