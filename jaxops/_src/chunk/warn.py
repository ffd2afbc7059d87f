"""Tells the user which arrays stay whole, and why."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxops._src.chunk.large import LargeArrays, candidates, device_bytes
from jaxops._src.jaxprs.control_flow import is_inlined, subprograms
from jaxops._src.jaxprs.lines import line_of
from jaxops._src.jaxprs.rewriting import ClosedJaxpr
from jaxops._src.rows.graph import Equation, Graph, Variable
from jaxops._src.rows.obstacles import Obstacle

#: The array that was needed whole, and what needed it; `None` stands for the function's caller.
Cause = tuple[Variable, Obstacle | None]


def _name(array: Variable) -> str:
    line = line_of(array.equation.path if array.equation else ())
    return f"the array {array.aval.dtype}{list(array.shape)}{line}"


def amount(size: int) -> str:
    """A number of bytes, in words."""
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size:,} bytes"


class Lost(NamedTuple):
    """A large array that stays whole."""

    array: Variable
    reason: str


def report(lost: Iterable[Lost], max_bytes: int) -> None:
    """Warns of those that are above a limit. The same line of an unrolled layer counts once."""
    sizes = ((array, reason, device_bytes(array.aval)) for array, reason in lost)
    said = (
        f"chunk: {_name(x)} stays whole, at {amount(n)}: {why}."
        for x, why, n in sizes
        if n > max_bytes
    )
    for message in dict.fromkeys(said):
        warnings.warn(message, stacklevel=1)


def _largest(arrays: Iterable[Variable], max_bytes: int) -> list[Variable]:
    """The largest, if it is above the limit. Of several, it is the first."""
    above = (x for x in arrays if device_bytes(x.aval) > max_bytes)
    return sorted(above, key=lambda x: -device_bytes(x.aval))[:1]


def lost_arrays(
    before: LargeArrays, after: LargeArrays, causes: Mapping[Variable, Cause], max_bytes: int
) -> Iterator[Lost]:
    """One for each family of which some arrays were given up.

    An array without a cause of its own is no longer large, as it is made from one that stays whole.
    """
    lost = [x for x in before.family if x not in after.family]
    for first in sorted(before.families(lost)):
        own = [x for x in lost if before.family[x] == first]
        given_up = [x for x in causes if before.family.get(x) == first]
        for array in _largest([*given_up, *own], max_bytes):
            needed, obstacle = causes.get(array) or causes[(given_up or list(causes))[0]]
            subject = "it" if needed is array else _name(needed)
            yield Lost(array, str(obstacle or f"{subject} is returned"))


def lost_in_a_rule(equation: Equation, max_bytes: int) -> Iterator[Lost]:
    """If a call with a custom rule makes a large array, and reduces it too."""

    def inner(eqn: JaxprEqn) -> ClosedJaxpr | None:
        is_call = subprograms(eqn) and (is_inlined(eqn) or eqn.primitive.name == "remat2")
        return subprograms(eqn)[0].jaxpr if is_call else None

    graph = Graph(subprograms(equation.eqn)[0].jaxpr, inner, path=equation.path)
    large = LargeArrays(graph, candidates(graph, max_bytes), max_bytes)
    for array in _largest(large.family, max_bytes):
        yield Lost(array, f"it lies inside the custom derivative rule{line_of(equation.path)}")
