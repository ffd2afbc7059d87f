"""Tells the user which arrays stay whole, and why."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxops._src.chunk.large import LargeArrays, bytes_of, candidates
from jaxops._src.chunk.memory import HasVariables
from jaxops._src.jaxprs.control_flow import is_inlined, subprograms
from jaxops._src.jaxprs.lines import line_of
from jaxops._src.jaxprs.primitives import CHEAP
from jaxops._src.jaxprs.rewriting import ClosedJaxpr
from jaxops._src.rows.graph import Equation, Graph, Variable
from jaxops._src.rows.obstacles import Obstacle, Reason

#: The array that was needed whole, and what needed it; `None` stands for the function's caller.
Cause = tuple[Variable, Obstacle | None]


def _name(array: Variable) -> str:
    line = line_of(array.path)
    return f"the array {array.aval.dtype}{list(array.shape)}{line}"


def amount(size: int) -> str:
    """A number of bytes, in words."""
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size:,} bytes"


class Lost(NamedTuple):
    """A large array that stays whole."""

    array: Variable
    reason: str | None = None
    """It has none if it is not much larger than the arrays that it is made from."""
    equations: Sequence[Equation] = ()
    """Those that make or read the arrays that stay whole with it."""


def report(lost: Iterable[Lost], max_bytes: int) -> None:
    """Warns of those that are above a limit. The same line of an unrolled layer counts once."""
    above = [x for x in lost if bytes_of(x.array) > max_bytes]
    others = [x.array for x in above if x.reason is None]
    more = f" So do {len(others) - 1} more above `max_bytes`." if len(others) > 1 else ""
    why = f"it is not much larger than its operands.{more} A `budget` can free such arrays"
    above = [x for x in above if x.reason] + [Lost(x, why) for x in _largest(others, max_bytes)]
    said = (f"{_name(x)} stays whole, at {amount(bytes_of(x))}: {why}" for x, why, _ in above)
    for message in dict.fromkeys(said):
        warnings.warn(f"chunk: {message}.", stacklevel=1)


def _largest(arrays: Iterable[Variable], max_bytes: int) -> list[Variable]:
    """The largest, if it is above the limit. Of several, it is the first."""
    above = (x for x in arrays if bytes_of(x) > max_bytes)
    return sorted(above, key=lambda x: -bytes_of(x))[:1]


def lost_arrays(
    before: LargeArrays,
    after: LargeArrays,
    causes: Mapping[Variable, Cause],
    made: Collection[Variable],
    max_bytes: int,
) -> Iterator[Lost]:
    """One for each family of which some arrays were given up, and are `made` at all.

    An array without a cause of its own is no longer large, as it is made from one that stays whole.
    """
    lost = [x for x in before.family if x not in after.family and x in made]
    for first in sorted(before.families(lost)):
        own = [x for x in lost if before.family[x] == first]
        given_up = [x for x in causes if before.family.get(x) == first]
        for array in _largest((x for x in (*given_up, *own) if x in made), max_bytes):
            found = [causes[x] for x in (array, *(given_up or causes)) if x in causes]
            if not any(before.family.get(x) == first for x in after.family):
                # Chunks may gain nothing only because another array is needed whole.
                found.sort(key=lambda x: bool(x[1] and x[1].reason is Reason.NO_GAIN))
            needed, obstacle = found[0]
            subject = "it" if needed is array else _name(needed)
            arrays = set(own)
            around = [
                x
                for x in before.equations[first]
                if not arrays.isdisjoint((*x.operands, *x.results))
            ]
            yield Lost(array, str(obstacle or f"{subject} is returned"), around)


def other_arrays(
    order: Iterable[HasVariables], grown: LargeArrays, outputs: Sequence[Variable], max_bytes: int
) -> Iterator[Lost]:
    """The stored arrays above the limit that are neither outputs nor in one of those families."""
    for y in (y for unit in order for y in unit.results if y not in grown.family):
        if (
            bytes_of(y) > max_bytes
            and y not in outputs
            and y.equation
            and y.equation.name not in CHEAP
        ):
            yield Lost(y)


def lost_in_a_rule(equation: Equation, closed: ClosedJaxpr, max_bytes: int) -> Iterator[Lost]:
    """If a call with a custom rule makes a large array, and reduces it too."""

    def inner(eqn: JaxprEqn) -> ClosedJaxpr | None:
        is_call = subprograms(eqn) and (is_inlined(eqn) or eqn.primitive.name == "remat2")
        return subprograms(eqn)[0].jaxpr if is_call else None

    graph = Graph(closed, inner, path=equation.path)
    large = LargeArrays(graph, candidates(graph, max_bytes), max_bytes)
    for array in _largest(large.family, max_bytes):
        yield Lost(array, "it lies inside a custom derivative rule", [equation])
