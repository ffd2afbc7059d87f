"""The equations that make the large operands of another, as a function of small arrays."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxops._src.chunk.large import LargeArrays
from jaxops._src.core.marks import OWN_RULE
from jaxops._src.jaxprs.control_flow import has_own_rule, held_equations
from jaxops._src.jaxprs.rewriting import as_written, evaluate
from jaxops._src.rows.custom_rules import note_of_rule
from jaxops._src.rows.graph import Equation, Variable, equations_behind


def may_not_be_linear(equation: Equation) -> bool:
    """Whether it has a user's backward rule, which may notice a cotangent in shares or scaled."""
    held = held_equations(equation.eqn)
    rules = (x for x in (equation.eqn, *held) if has_own_rule(x))
    return any(
        x.primitive.name != "custom_jvp_call" and note_of_rule(x) is not OWN_RULE for x in rules
    )


class Producers(NamedTuple):
    """They can run again wherever their results are needed."""

    equations: tuple[Equation, ...] = ()
    operands: tuple[Variable, ...] = ()
    """The small arrays that they start from."""
    results: tuple[Variable, ...] = ()

    @classmethod
    def of(cls, reader: Equation, large: LargeArrays) -> "Producers | None":
        """Those of an equation's large operands, unless it matters how often they run."""
        results = tuple(dict.fromkeys(x for x in reader.operands if x in large.family))
        own = equations_behind(results, lambda x: x in large.family or x in large.broadcasts)
        if any(x.eqn.effects or may_not_be_linear(x) for x in own):
            return None
        made = {y for equation in own for y in equation.results}
        operands = (x for equation in own for x in equation.operands if x not in made)
        return cls(tuple(own), tuple(dict.fromkeys(operands)), results)

    def __call__(self, operands: Sequence[Array]) -> dict[Variable, Array]:
        """The large arrays."""
        arrays = dict(zip(self.operands, operands, strict=True))
        for equation in self.equations:
            with as_written(equation.eqn):
                found = evaluate(equation.eqn, *(arrays[x] for x in equation.operands))
            arrays.update(zip(equation.results, found, strict=True))
        return {y: arrays[y] for y in self.results}
