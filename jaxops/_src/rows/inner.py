"""The row program of a jaxpr that an equation holds."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax import Array
from jax.extend.core import JaxprEqn

from jaxops._src.jaxprs.control_flow import is_plain_call, subprograms
from jaxops._src.jaxprs.rewriting import ClosedJaxpr
from jaxops._src.rows.equivalents import is_fused_loss
from jaxops._src.rows.graph import Equation, Graph, Variable
from jaxops._src.rows.program import Arrays, Evaluation, Origin, Part, RowProgram, Rule
from jaxops._src.rows.views import View


class Context(NamedTuple):
    """Where an equation stands."""

    rule_for: Callable[["Context", Equation], Rule]
    general: bool = False
    """Whether shortcuts take their general branch. A branch and whoever reads its residuals must
    agree on that, so it holds only where the rows compute everything."""
    depth: int = 0
    """The number of custom rules around it."""
    keeps_derivatives: bool = True
    """If not, a custom rule is an ordinary call, and the program must not be differentiated."""

    def rule(self, equation: Equation) -> Rule:
        """That of an equation in this place."""
        return self.rule_for(self, equation)


def jaxpr_of_a_call(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr of a plain call, whose equations can stand in its place."""
    return subprograms(eqn)[0].jaxpr if is_plain_call(eqn) and not is_fused_loss(eqn) else None


def copies(variables: Iterable[Variable]) -> list[Variable]:
    """New inputs, of which as much is known as of the operands that give them."""
    return [dataclasses.replace(x) for x in variables]


class InnerProgram:
    """Makes parts of a jaxpr's results, from parts of its inputs and of its constants."""

    def __init__(
        self, context: Context, equation: Equation, closed: ClosedJaxpr, inputs: Sequence[Variable]
    ) -> None:
        graph = Graph(closed, jaxpr_of_a_call, inputs, path=equation.path, general=context.general)
        self.inputs, self.outputs, self._own = list(inputs), graph.outputs, set(inputs)
        self._program = RowProgram(
            context.rule, lambda part: Origin.INPUT if part.variable in self._own else Origin.MADE
        )

    def result(self, index: int, view: View | None) -> Part:
        """A part of a result. Raises an `Obstacle` if it cannot be made."""
        part = Part(self.outputs[index], view)
        self._program.add(part)
        return part

    def _is_at_hand(self, part: Part) -> bool:
        return part.view is None and part.variable.is_constant and part.variable not in self._own

    def needs(self, wanted: Iterable[Part]) -> list[Part]:
        """What the caller must give for some results: parts of inputs, and rows of constants."""
        return [x for x in self._program.inputs(wanted) if not self._is_at_hand(x)]

    def evaluations(self, wanted: Iterable[Part]) -> list[Evaluation]:
        """See `RowProgram`."""
        return self._program.evaluations(wanted)

    def __call__(self, wanted: Sequence[Part], given: Arrays) -> list[Array]:
        """Computes some results."""
        constants = filter(self._is_at_hand, self._program.inputs(wanted))
        return self._program(wanted, {x: x.variable.read({}) for x in constants} | dict(given))


def renamed(part: Part, names: Mapping[Variable, Variable]) -> Part:
    """The same part of the corresponding variable, if there is one."""
    return part._replace(variable=names.get(part.variable, part.variable))
