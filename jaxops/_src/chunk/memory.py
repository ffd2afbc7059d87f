"""Estimates the memory that a plan takes in both passes, without a compiler.

`chunk` is traced inside `grad`, so it can ask neither XLA nor JAX. It goes through the forward pass
and adds up the residuals. When the backward pass reaches an equation, it holds the residuals up to
there, and a cotangent for each array that was alive there. The estimate is meant to err high.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from jaxops._src.chunk.large import bytes_of
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.jaxprs.primitives import (
    BY_THEIR_RESULT,
    CHEAP,
    ELEMENTWISE,
    LINEAR,
    PRODUCTS,
    ZERO_DERIVATIVE,
)
from jaxops._src.rows.graph import Equation, Variable

#: These take cheap operands into their own kernel.
FUSING = CHEAP | ELEMENTWISE | {"reduce_max", "reduce_min", "reduce_sum"}


class HasVariables(Protocol):
    """An equation, or anything else that a plan runs."""

    @property
    def operands(self) -> Sequence[Variable]:
        """The arrays that it reads."""

    @property
    def results(self) -> Sequence[Variable]:
        """The arrays that it makes."""


class Footprint(NamedTuple):
    """What one unit of a plan takes, beside its results."""

    keeps: Sequence[Variable] = ()
    """The operands and results that its backward pass needs."""
    residuals: int = 0
    """The bytes of the arrays inside it that its backward pass needs."""
    working: int = 0
    """The bytes that it takes besides, while either of its passes runs."""


def total_bytes(variables: Iterable[Variable]) -> int:
    """On one device."""
    return sum(map(bytes_of, variables))


def of_primitive(equation: Equation, differentiated: set[Variable]) -> Footprint:
    """For an equation that holds no jaxpr."""
    name, operands = equation.name, equation.operands
    if not any(y in differentiated for y in equation.results):
        return Footprint()
    if name in LINEAR:  # it needs only its indices or its condition
        return Footprint([x for x in operands if not is_inexact(x.aval)])
    if PRODUCTS.get(name) == (0, 1):
        return Footprint(
            [
                x
                for x, other in zip(operands, operands[1::-1], strict=False)
                if other in differentiated
            ]
        )
    if name == "div" and operands[1] not in differentiated:
        return Footprint(operands[1:])
    return Footprint(equation.results if name in BY_THEIR_RESULT else operands)


class Timeline:
    """The memory along the forward pass of some units. Inputs and their gradients do not count.

    Args:
        units: In their order.
        outputs: What must outlive them.
        footprint: That of a unit, given the variables that are differentiated.
        is_stacked: Whether the residuals leave a loop or a branch. JAX then hands out each, so XLA
            cannot compute the cheap ones again.
        stored: Arrays that count as stored, even if XLA might fuse them.
    """

    def __init__(
        self,
        units: Sequence[HasVariables],
        outputs: Sequence[Variable],
        footprint: Callable[..., Footprint],
        *,
        is_stacked: bool = False,
        stored: Collection[Variable] = (),
    ) -> None:
        count, made = len(units), {y: i for i, unit in enumerate(units) for y in unit.results}
        read = {x for unit in units for x in unit.operands}
        differentiated = {
            x for x in read if x not in made and is_inexact(x.aval) and not x.is_constant
        }
        self.last_read = {x: i for i, unit in enumerate(units) for x in unit.operands if x in made}
        self.last_read |= {y: count for y in outputs if y in made}
        self.made = made
        stored = {*stored, *(x for y in units if _name(y) not in FUSING for x in y.operands)}

        self.residuals, self.working = [0] * count, [0] * count
        """For each unit, the bytes that it adds to the residuals, and its other bytes."""
        sources: dict[Variable, frozenset[Variable]] = {}  # the stored arrays behind each
        last_use, kept = dict[Variable, int](), set[Variable]()
        for i, unit in enumerate(units):
            behind = frozenset[Variable]().union(*(sources.get(x, ()) for x in unit.operands))
            last_use.update(dict.fromkeys(behind, i))
            is_cheap = _name(unit) in CHEAP
            for y in unit.results:
                is_fused = (
                    is_cheap
                    and y not in stored
                    and total_bytes(behind - kept) <= 2 * total_bytes([y])
                )
                sources[y] = behind if is_fused else frozenset([y])
            if _name(unit) not in ZERO_DERIVATIVE and not differentiated.isdisjoint(unit.operands):
                differentiated.update(y for y in unit.results if is_inexact(y.aval))
            own = footprint(unit, differentiated)
            keeps = (x for x in own.keeps if x in made)
            new = {y for x in keeps for y in ([x] if is_stacked else sources[x])} - kept
            kept |= new
            self.residuals[i], self.working[i] = own.residuals + total_bytes(new), own.working

        # A stored array is alive in the forward pass, and its cotangent in the backward pass.
        stored_changes, alive_changes = [0] * (count + 2), [0] * (count + 2)
        for y, first in made.items():
            size = total_bytes([y])
            alive_changes[first + 1] += size
            alive_changes[self.last_read.get(y, first) + 1] -= size
            if y in sources[y] and y not in outputs:
                stored_changes[first] += size
                stored_changes[last_use.get(y, first) + 1] -= size
        self.crossing = list(itertools.accumulate(alive_changes))
        """For each unit, the bytes that the units before it hand to it and to those after it."""
        alive = itertools.accumulate(stored_changes)
        # XLA:CPU draws noise in a loop that carries several such arrays, whenever it likes.
        noise = (total_bytes(unit.results) for unit in units if _name(unit) == "random_bits")
        extra = 4 * max(noise, default=0)
        self.working = [a + b + extra for a, b in zip(self.working, alive, strict=False)]

    def peak(self, start: int = 0, stop: int | None = None) -> int:
        """Of some consecutive units, without the residuals of those before them."""
        residuals = itertools.accumulate(self.residuals[start:stop])
        return max(
            (a + b for a, b in zip(residuals, self.working[start:stop], strict=True)), default=0
        )


def _name(unit: HasVariables) -> str | None:
    return unit.name if isinstance(unit, Equation) else None
