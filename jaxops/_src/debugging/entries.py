"""Narrows a mismatch to the derivative of one entry by another, which a user can reproduce."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.finding import rounded, written
from jaxops._src.debugging.mismatches import Verdict
from jaxops._src.debugging.nearby import Direction
from jaxops._src.debugging.runs import Recording, run_along
from jaxops._src.debugging.tape import Tape

#: The cotangents to try. A rule that ignores or clips its cotangent may be right for 1.
_FACTORS = (1, 2, -2)


class Entry(NamedTuple):
    """One entry of one of several arrays."""

    array: int
    """The position of its array among the others."""
    position: int
    """Its index in the flattened array."""

    @classmethod
    def at(cls, arrays: Direction, position: int) -> "Entry":
        """The entry at a position in all the arrays, flattened and joined."""
        for i, x in arrays.items():
            if position < x.size:
                return cls(i, position)
            position -= x.size
        raise IndexError(position)

    def alone(self, arrays: Direction, value: complex) -> Direction:
        """An array that has this entry alone."""
        x = np.zeros_like(arrays[self.array])
        x.flat[self.position] = value
        return {self.array: x}

    def of(self, arrays: Direction) -> Any:
        """The value of this entry."""
        return arrays[self.array].flat[self.position]

    def name(self, arrays: Direction, names: Sequence[str], value: complex = 1) -> str:
        """The entry as Python code. If it is complex, an imaginary `value` picks that part."""
        x = arrays[self.array]
        index = list(map(int, np.unravel_index(self.position, x.shape)))
        part = (".imag" if value.imag else ".real") if np.iscomplexobj(x) else ""
        return f"{names[self.array]}{index or ''}{part}"


class Numbers(NamedTuple):
    """A derivative, as autodiff gives it and as it should be."""

    autodiff: float | None = None
    differences: float | None = None
    sentence: str = ""


class Suspects(NamedTuple):
    """The records that are blamed for a mismatch."""

    paths: frozenset[Any]
    """The `path` of each."""
    are_alone: bool
    """Whether the whole function shows their mismatch, and no kink beside it."""

    def gap(self, run: Recording, weights: Direction) -> float:
        """The gap that the suspects cause in another run, or under other weights."""
        whole, backward = run.compared(weights)
        shares = (x for record, x in backward.shares if record.path in self.paths)
        return whole.gap if self.are_alone else sum(share.gap for share in shares)

    def show(self, run: Recording, weights: Direction) -> bool:
        """Whether the suspects are wrong in that run too, and nothing makes up for it."""
        whole, backward = run.compared(weights)
        shares = (x for record, x in backward.shares if record.path in self.paths)
        gap = sum(share.gap for share in shares if share.verdict != Verdict.RIGHT)
        return whole.verdict == Verdict.WRONG or 10 * abs(whole.gap) > abs(gap) > 0


def narrowed(whole: Direction, gap: Callable[[Direction], float]) -> Entry:
    """An entry that has a share in the gap, found by halving."""
    flat = np.concatenate([x.ravel() != 0 for x in whole.values()])
    starts = dict(zip(whole, np.cumsum([0, *(x.size for x in whole.values())]), strict=False))

    def part(positions: Any) -> Direction:
        kept = np.zeros(flat.size, bool)
        kept[positions] = True
        masks = {i: kept[starts[i] :][: x.size].reshape(x.shape) for i, x in whole.items()}
        return {i: np.where(mask, whole[i], 0) for i, mask in masks.items()}

    left = np.flatnonzero(flat)
    total = gap(whole) if len(left) > 1 else 0.0
    while half := len(left) // 2:
        share = gap(part(left[:half]))
        is_first = abs(share) >= abs(total - share)
        left, total = (left[:half], share) if is_first else (left[half:], total - share)
    return Entry.at(whole, int(left[0]))


def _sides(run: Recording, weights: Direction, length: float) -> Any:
    """The derivative from each side that lies in the domain."""
    whole = run.compared(weights)[0]
    return (whole.operands.quotients[1] + whole.limits) / length


def _numbers(
    call: TracedCall,
    tape: Tape,
    run: Recording,
    along: Direction,
    weights: Direction,
    by: Entry,
    name: str,
) -> Numbers:
    """The numbers for a direction and weights of one entry each. A second step gives the error."""
    step = by.of(along)
    length = step.real or step.imag
    gradient = run.gradient(run.compared(weights)[1].gradient)
    autodiff = float((by.of(gradient) * step / length).real)
    sides, again, plain = (
        _sides(each, weights, length)[:: 1 if length > 0 else -1]
        for each in (
            run,
            run_along(call, tape, along, 2 * run.step_size),
            run_along(call, tape, along, run.step_size, holds=False),
        )
    )
    defined = np.isfinite(sides) & np.isfinite(again)
    true, error = sides[defined].mean(), np.abs(sides - again)[defined].max(initial=0)
    scale = np.abs(sides - np.nan_to_num(autodiff, posinf=0, neginf=0))[defined].max(initial=0)
    start = f"For the derivative of {name}, autodiff gives"
    if not error < 0.005 * scale:
        autodiff = rounded(autodiff, 0, 0)[0]
        return Numbers(autodiff, None, f"{start} {written(autodiff)}.")
    words = written(rounded(autodiff, true, error)[1])
    if np.ptp(sides[defined]) > 4 * error + 1e-3 * scale:
        above, below = (rounded(autodiff, x, error)[1] for x in sides)
        words = f"{written(above)} from above and {written(below)} from below"
    if not (np.abs(sides - plain)[defined] <= 4 * error + 1e-4 * scale).all():
        words += ", if what `stop_gradient` holds stays fixed"
    autodiff, true = rounded(autodiff, float(true), error)
    return Numbers(autodiff, true, f"{start} {written(autodiff)}, and differences give {words}.")


def _units(x: Any) -> tuple[complex, ...]:
    return (1, 1j) if np.iscomplexobj(x) else (1,)


def numbers_of_a_mismatch(
    call: TracedCall,
    tape: Tape,
    run: Recording,
    along: Direction,
    weights: Direction,
    suspects: Suspects,
) -> Numbers:
    """The numbers of a derivative for which the suspects are wrong, if one is found."""

    def gap_along(one: Direction, part: Direction) -> float:
        return suspects.gap(run_along(call, tape, part, run.step_size), one)

    of = narrowed(weights, partial(suspects.gap, run))
    for factor, unit in itertools.product(_FACTORS, _units(weights[of.array])):
        one = of.alone(weights, factor * unit.conjugate())
        if not suspects.show(run, one):
            continue
        by = narrowed(along, partial(gap_along, one))
        step = abs(by.of(along)) * (-1 if by.of(along).real < 0 else 1)
        for way in _units(along[by.array]):
            single = by.alone(along, step * way)
            moved = run_along(call, tape, single, run.step_size)
            if suspects.show(moved, one):
                result = f"{factor} * " * (factor != 1) + of.name(weights, call.results, unit)
                name = f"`{result}` by `{by.name(along, call.names, way)}`"
                return _numbers(call, tape, moved, single, one, by, name)
    return Numbers()


def numbers_of_a_nan(
    call: TracedCall, tape: Tape, run: Recording, along: Direction, weights: Direction, by: Entry
) -> Numbers:
    """The numbers of a derivative by this entry that is not finite, if one is found."""
    single = by.alone(along, by.of(along).real)
    run = run_along(call, tape, single, run.step_size)

    def is_bad(part: Direction) -> bool:
        return not np.isfinite(by.of(run.gradient(run.compared(part)[1].gradient)))

    for i, weight in weights.items():
        if weight.any() and is_bad({i: weight}):
            changes = np.abs(np.array(run.outputs[i].nearby) - run.outputs[i].array)
            sizes = np.where(weight != 0, np.nan_to_num(changes).max(0), -1)
            of = Entry(i, int(sizes.argmax()))
            if is_bad(one := of.alone(weights, 1)):
                name = f"`{of.name(weights, call.results)}` by `{by.name(along, call.names)}`"
                return _numbers(call, tape, run, single, one, by, name)
    return Numbers(math.nan)
