"""A jaxpr as one list of equations, with some of its calls replaced by their own equations."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxops._src.core.marks import Shortcut, note_of
from jaxops._src.jaxprs.control_flow import subprograms
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, opened, rewrite, traced


class Split(NamedTuple):
    """An axis of an array is cut into parts, which lie on different devices."""

    axis: int
    parts: int


@dataclass(eq=False)
class Variable:
    """An input, a constant of the jaxpr, or a result of an equation."""

    aval: Any
    equation: "Equation | None" = None
    known: Any = None
    """The array itself, for a constant of the jaxpr."""
    is_constant: bool = False
    """Whether it depends on nothing that is traced."""
    is_used: bool = False
    """Whether an equation reads it, or the jaxpr returns it."""
    splits: dict[Hashable, Split] = field(default_factory=dict)
    """For each automatic axis of a mesh that is known to split the array, how it does."""

    @classmethod
    def of(cls, array: Any) -> "Variable":
        """A constant of the jaxpr, which an outer transform may trace."""
        return cls(jax.typeof(array), None, array, not isinstance(array, jax.core.Tracer))

    @property
    def shape(self) -> tuple[int, ...]:
        """A token for effects counts as a scalar."""
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    @property
    def path(self) -> tuple[JaxprEqn, ...]:
        """That of the equation that makes it. An input or a constant has none."""
        return self.equation.path if self.equation else ()

    def read(self, arrays: Mapping["Variable", Any]) -> Any:
        """Its array, given those of the inputs and of the results so far."""
        return self.known if self.known is not None and self not in arrays else arrays[self]


@dataclass(eq=False)
class Equation:
    """An equation of a graph. The same `JaxprEqn` gives one for each call of its jaxpr."""

    path: tuple[JaxprEqn, ...]
    """The calls around it, outermost first, and then its own `JaxprEqn`."""
    operands: list[Variable]
    place: int
    """Its index in the graph."""
    results: list[Variable] = field(default_factory=list)

    @property
    def eqn(self) -> JaxprEqn:
        """JAX's own object."""
        return self.path[-1]

    @property
    def name(self) -> str:
        """That of its primitive."""
        return self.eqn.primitive.name


class Graph:
    """The equations of a jaxpr.

    Args:
        closed: The jaxpr.
        replacement: Gives the jaxpr whose equations take the place of an equation, or `None`.
        inputs: The variables to use for the jaxpr's inputs.
        path: The calls around the jaxpr.
        constant: Gives the variable for a constant of the jaxpr.
        general: Whether each `Shortcut` of our ops takes its general branch, which treats the
            rows singly.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        replacement: Callable[[JaxprEqn], ClosedJaxpr | None],
        inputs: Sequence[Variable] | None = None,
        *,
        path: tuple[JaxprEqn, ...] = (),
        constant: Callable[[Any], Variable] = Variable.of,
        general: bool = False,
    ) -> None:
        self.equations: list[Equation] = []
        self.inputs = list(inputs or (Variable(v.aval) for v in opened(closed)[0].invars))
        branches: dict[Variable, int] = {}  # the branch that each index of a shortcut now picks

        def read(closed: ClosedJaxpr, inputs: Sequence[Variable], outer: Any) -> list[Variable]:
            return rewrite(closed, lambda eqn, xs: add((*outer, eqn), xs), inputs, constant)

        def add(path: tuple[JaxprEqn, ...], operands: list[Variable]) -> list[Variable]:
            eqn, name = path[-1], path[-1].primitive.name
            if general and isinstance(note := note_of(eqn), Shortcut):
                aval = operands[0].aval
                index = traced(lambda: jnp.full(aval.shape, note.general, aval.dtype), [])
                results = read(index, [], path)
                branches[results[0]] = note.general
                return results
            if name == "cond" and operands[0] in branches:
                return read(subprograms(eqn)[branches[operands[0]]].jaxpr, operands[1:], path)
            if (inner := replacement(eqn)) is not None:
                return read(inner, operands, path)
            results = self._append(path, operands)
            # `cond` and `switch` pass their index through these.
            if (
                name in ("clamp", "convert_element_type")
                and (x := operands[len(operands) // 2]) in branches
            ):
                branches[results[0]] = branches[x]
            return results

        self.outputs = read(closed, self.inputs, path)
        for y in self.outputs:
            y.is_used = True

    def _append(self, path: tuple[JaxprEqn, ...], operands: list[Variable]) -> list[Variable]:
        equation = Equation(path, operands, len(self.equations))
        self.equations.append(equation)
        for x in operands:
            x.is_used = True
        constant = all(x.is_constant for x in operands) and not path[-1].effects
        equation.results = [Variable(v.aval, equation, None, constant) for v in path[-1].outvars]
        return equation.results


def equations_behind(
    variables: Sequence[Variable], follows: Callable[[Variable], bool] = lambda _: True
) -> list[Equation]:
    """The equations that some variables come from, in order, as far back as `follows` says."""
    found, unseen = set[Equation](), list(variables)
    while unseen:
        x = unseen.pop()
        if x.equation and x.equation not in found and follows(x):
            found.add(x.equation)
            unseen += x.equation.operands
    return sorted(found, key=lambda x: x.place)
