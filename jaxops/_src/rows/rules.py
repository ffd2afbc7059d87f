"""Picks the rule for an equation."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

from jax import Array

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.guard.primitive import guarded_program
from jaxops._src.jaxprs.control_flow import (
    equations,
    has_own_rule,
    has_side_effects,
    is_inlined,
    subprograms,
)
from jaxops._src.jaxprs.primitives import axes
from jaxops._src.rows.control_flow import (
    CallRule,
    ControlFlowRule,
    GuardedCallRule,
    IterationRule,
    SolveRule,
)
from jaxops._src.rows.custom_rules import BackwardRule, ForwardRule
from jaxops._src.rows.equivalents import equivalent, is_fused_loss
from jaxops._src.rows.graph import Equation
from jaxops._src.rows.inner import Context
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.primitives import PrimitiveRule, draws_other_noise
from jaxops._src.rows.program import Arrays, Evaluation, Part, Rule
from jaxops._src.rows.views import View


class _EitherRule(Rule):
    """Takes a second rule for the rows in some views."""

    def __init__(
        self, usual: Rule, takes: Callable[[Part, View], object], other: Callable[[], Rule]
    ) -> None:
        self._usual, self._takes, self._other = usual, takes, functools.cache(other)

    def _rule(self, part: Part) -> Rule:
        return self._other() if part.view and self._takes(part, part.view) else self._usual

    def needs(self, part: Part) -> Sequence[Part]:
        return self._rule(part).needs(part)

    def group(self, part: Part) -> Hashable:
        return self._rule(part), self._rule(part).group(part)

    def inner(self, parts: Sequence[Part]) -> Iterable[Evaluation]:
        return self._rule(parts[0]).inner(parts)

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        return self._rule(parts[0])(parts, given)


def _over_iterations(context: Context, equation: Equation) -> Rule:
    """For rows that lie along the axis that a `scan` stacks."""
    (body,) = subprograms(equation.eqn)
    if body.carried:
        raise Obstacle
    eqns = list(equations(body.jaxpr))
    if any(map(draws_other_noise, eqns)):
        raise Obstacle(Reason.NOISE)
    # A `vmap` of these may be a loop again, or repeat an effect for each row.
    if has_side_effects(equation.eqn) or any(
        x.primitive.name == "custom_vmap_call" or (x.invars and not (subprograms(x) or axes(x)))
        for x in eqns
    ):
        return IterationRule(context, equation)
    return CallRule(context, equation, equivalent(equation.eqn))


def rule_for(context: Context, equation: Equation) -> Rule:
    """Raises an `Obstacle` only when a part is asked for that it cannot make."""
    eqn, name, subs = equation.eqn, equation.name, subprograms(equation.eqn)

    def unless(takes: Callable[[Part, View], object]) -> Rule:
        """The primitive itself, or for some rows its equivalent."""
        return _EitherRule(
            PrimitiveRule(equation), takes, lambda: CallRule(context, equation, equivalent(eqn))
        )

    if (
        name in ("shard_map", "tile")
        or is_fused_loss(eqn)
        or (name == "reshape" and eqn.params["dimensions"])
    ):
        return unless(lambda *_: True)
    if name == "random_bits":  # `vmap` can take the axes of the keys
        return unless(
            lambda _, view: any(x.axis >= len(equation.operands[0].shape) for x in view.digits)
        )
    if not subs:
        return PrimitiveRule(equation)
    if name == "custom_linear_solve":
        return SolveRule(context, equation) if len(eqn.outvars) == 1 else PrimitiveRule(equation)
    if name == "scan":
        stacked = equation.results[len(subs[0].carried) :]
        return _EitherRule(
            ControlFlowRule(context, equation),
            lambda part, view: part.variable in stacked and view.on(0),
            functools.partial(_over_iterations, context, equation),
        )
    if not is_inlined(eqn):
        return ControlFlowRule(context, equation)
    if guarded := guarded_program(eqn):
        return GuardedCallRule(context, equation, guarded)
    is_differentiable = any(is_inexact(x.aval) and not x.is_constant for x in equation.operands)
    if has_own_rule(eqn) and is_differentiable and context.keeps_derivatives:
        return (ForwardRule if name == "custom_jvp_call" else BackwardRule)(context, equation)
    return CallRule(context, equation, subs[0].jaxpr)
