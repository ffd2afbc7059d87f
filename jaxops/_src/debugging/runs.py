"""One run of a tape: a function at its inputs, and at nearby points along a direction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.mismatches import (
    OFFSETS,
    BackwardPass,
    Cotangents,
    Mismatch,
    change,
    pull_back,
)
from jaxops._src.debugging.nearby import Direction, direction
from jaxops._src.debugging.places import Place
from jaxops._src.debugging.tape import Record, Tape, TapeArray
from jaxops._src.jaxprs.precision import upcast


class Recording(NamedTuple):
    """The records of one run, with its inputs and outputs."""

    records: list[Record]
    inputs: list[TapeArray]
    outputs: list[TapeArray]
    step_size: float
    excused: frozenset[Any] = frozenset()
    """The paths of the records whose mismatch is no fault."""

    def seeds(self, weights: Direction) -> Cotangents:
        """The cotangents of a weighted sum of the outputs."""
        found: Cotangents = {}
        for i, weight in weights.items():
            found[self.outputs[i]] = found.get(self.outputs[i], 0) + weight
        return found

    def gradient(self, cotangents: Cotangents) -> Direction:
        """Of the cotangents that a backward pass leaves, those of the differentiated inputs."""
        return {
            i: np.asarray(cotangents[x]) if x in cotangents else np.zeros_like(x.array)
            for i, x in enumerate(self.inputs)
            if x.has_tangent
        }

    def compared(self, weights: Direction) -> tuple[Mismatch, BackwardPass]:
        """The mismatch of a weighted sum of the outputs, and its backward pass."""
        seeds = self.seeds(weights)
        backward = pull_back(self.records, seeds, self.step_size)
        sides = [change(list(each.items()), self.step_size) for each in (seeds, backward.gradient)]
        rounding = sum(share.rounding**2 for _, share in backward.shares) ** 0.5
        shares = [x for x in backward.shares if not self.excused or x[0].path not in self.excused]
        return Mismatch(sides[0], sides[1], rounding), backward._replace(shares=shares)


def run_along(
    call: TracedCall,
    tape: Tape,
    along: Direction,
    step_size: float,
    *,
    holds: bool = True,
    start: float = 0.0,
    offsets: Any = OFFSETS,
) -> Recording:
    """Runs the call `start` away from its inputs, and at points `offsets` steps from there."""
    inputs = [TapeArray(upcast(x)) for x in call.arrays]
    for i, v in along.items():
        x = inputs[i].array + start * v if start else inputs[i].array
        inputs[i] = TapeArray(
            x, [x + step_size * offset * v for offset in offsets], has_tangent=True
        )
    tape.records, tape.holds = [], holds
    outputs = tape.run(call.jaxpr, inputs, Place())[: call.returned]
    return Recording(tape.records, inputs, outputs, step_size)


def random_weights(outputs: Sequence[TapeArray], rng: np.random.Generator) -> Direction:
    """Random cotangents for the finite entries of those outputs that differ at nearby points."""
    found = {}
    for i, y in enumerate(outputs):
        if y.nearby and is_inexact(jax.typeof(y.array)):
            array = np.asarray(y.array)
            found[i] = np.where(np.isfinite(array), direction(np.ones_like(array), rng), 0)
    return found
