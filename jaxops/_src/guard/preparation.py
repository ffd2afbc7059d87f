"""Rewrites a function before it is differentiated, inside its loops and branches too.

Each equation is offered to `corrections`. Its operands are `Expression`s, which know the equations
that made them, so that a correction can ask how they behave near the given inputs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.guard.corrections import corrected_operands, corrected_result
from jaxops._src.guard.hijax_rules import is_a_users_hijax, with_both_rules
from jaxops._src.guard.kinds import Kind, KindAnalysis
from jaxops._src.guard.masks import full
from jaxops._src.guard.neighbourhood import (
    EQUALITIES,
    Expression,
    Question,
    answer,
    hits_a_pole,
    nearby,
    sensitivity,
    stays_zero,
)
from jaxops._src.jaxprs.control_flow import (
    Subprogram,
    equations,
    has_own_rule,
    has_side_effects,
    is_inlined,
    is_plain_call,
    rebuild,
    subprograms,
)
from jaxops._src.jaxprs.rewriting import (
    AnyJaxpr,
    FlatFunction,
    as_function,
    evaluate,
    rewrite,
    traced,
)

#: An `Expression` cannot enter a loop or a branch, so the answers to these questions enter instead.
_QUESTIONS = {each.__name__: each for each in (hits_a_pole, nearby, sensitivity, stays_zero)}
#: An array and the answers about it, by the names of the questions. This is a pytree.
_Packed = tuple[Any, dict[str, Any]]


@dataclass
class _Preparation:
    """One pass over a jaxpr and those inside it."""

    analysis: KindAnalysis
    changed: bool = False
    """Whether any equation was corrected."""
    checkpoints: int = 0
    """How many checkpoints enclose the equation. In one, JAX skips a hijax backward rule."""

    def run(self, closed: AnyJaxpr, inputs: Sequence[Expression]) -> list[Expression]:
        """The results of a jaxpr."""
        kinds = iter(self.analysis.kinds_in(closed, [x.kind for x in inputs]).results)

        def rule(eqn: JaxprEqn, operands: list[Expression]) -> list[Expression]:
            return self._equation(eqn, operands, next(kinds))

        return rewrite(closed, rule, inputs, lambda x: Expression(x, Kind.CONSTANT))

    def _equation(
        self, eqn: JaxprEqn, operands: list[Expression], kinds: list[Kind]
    ) -> list[Expression]:
        if is_plain_call(eqn):
            return self.run(subprograms(eqn)[0].jaxpr, operands)
        is_differentiated = max(kinds, default=Kind.CONSTANT) > Kind.CONSTANT
        inside = None
        is_a_call = eqn.primitive.name == "remat2" or eqn.params.get("branches_platforms")
        if (is_a_call or has_own_rule(eqn)) and not has_side_effects(eqn):
            inside = functools.cache(lambda: self._inlined(eqn, operands))
        if eqn.primitive.name == "jit" or not is_inlined(eqn):
            outputs = self._control_flow(eqn, operands, kinds)
            return [replace(y, position=i, inside=inside) for i, y in enumerate(outputs)]
        new = corrected_operands(eqn, operands) if is_differentiated else {}
        values = [new.get(i, x.value) for i, x in enumerate(operands)]
        if is_differentiated and is_a_users_hijax(eqn) and not self.checkpoints:
            results, self.changed = with_both_rules(eqn, values), True
        else:
            results = evaluate(eqn, *values)
        outputs = [
            Expression(y, kind, eqn, operands, i, inside)
            for i, (y, kind) in enumerate(zip(results, kinds, strict=True))
        ]
        if len(outputs) == 1 and outputs[0].is_differentiated:
            outputs[0].value = corrected_result(eqn, outputs[0])
            self.changed |= bool(new) or outputs[0].value is not results[0]
        return outputs

    def _inlined(self, eqn: JaxprEqn, operands: list[Expression]) -> list[Expression]:
        """Traces a call again, inlined, so that questions about its results can see inside it."""
        sub = subprograms(eqn)[-1]
        inputs = [replace(x, value=lax.stop_gradient(x.value)) for x in operands]
        return _Preparation(self.analysis).run(sub.jaxpr, [inputs[i] for i in sub.operands])

    def _control_flow(
        self, eqn: JaxprEqn, operands: list[Expression], kinds: list[Kind]
    ) -> list[Expression]:
        """Rebuilds a call, a branch or a loop, with answers as further operands.

        The answers about a float enter with it, unless it is part of a loop's carry. A boolean also
        keeps its answer to `nearby` as a result, and from one iteration to the next.
        """
        subs = subprograms(eqn)
        inner = [each for sub in subs for each in equations(sub.jaxpr)]
        compares = any(
            each.primitive.name in EQUALITIES and is_inexact(each.invars[0].aval) for each in inner
        )
        tracks_nearby = compares or any(answer(nearby, x) is not None for x in operands)

        def packed(x: Expression, questions: Sequence[Question] = ()) -> _Packed:
            answers = {each.__name__: answer(each, x) for each in questions}
            if tracks_nearby and getattr(jax.typeof(x.value), "dtype", None) == jnp.bool_:
                near = answer(nearby, x)
                answers["nearby"] = full(x.value if near is None else near, x.value)
            return x.value, {
                name: full(found, x.value) if name in ("hits_a_pole", "stays_zero") else found
                for name, found in answers.items()
                if found is not None and found is not False
            }

        def unpacked(x: _Packed, kind: Kind) -> Expression:
            return Expression(x[0], kind, answers={_QUESTIONS[name]: a for name, a in x[1].items()})

        def run(sub: Subprogram, _: Any, inputs: list[_Packed]) -> list[Any]:
            entering = [given[i] for i in sub.operands]
            results = self.run(sub.jaxpr, list(map(unpacked, inputs, entering)))
            return [results[0].value] if sub.is_condition else list(map(packed, results))

        last, given = subs[-1], [x.kind for x in operands]
        for i, kind in zip(last.operands, self.analysis.input_kinds(last, given), strict=True):
            given[i] = kind
        carried = {last.operands[i] for i in last.carried}
        of_floats = [stays_zero, *[hits_a_pole, sensitivity] * compares]
        inputs = [
            packed(x, () if i in carried else of_floats if x.is_differentiated else [nearby])
            for i, x in enumerate(operands)
        ]
        self.checkpoints += (is_checkpoint := eqn.primitive.name == "remat2")
        results = rebuild(eqn, run, inputs)
        self.checkpoints -= is_checkpoint
        return list(map(unpacked, results, kinds))


def prepared(
    fun: FlatFunction, types: Sequence[AbstractValue], kinds: Sequence[Kind]
) -> FlatFunction:
    """`fun` with its corrections, for arguments of these types and kinds."""
    jaxpr = traced(fun, types)
    preparation = _Preparation(KindAnalysis(jaxpr, outputs_are_results=True))

    def rewritten(*inputs: Any) -> list[Any]:
        return [y.value for y in preparation.run(jaxpr, list(map(Expression, inputs, kinds)))]

    new = traced(rewritten, types)
    return as_function(new if preparation.changed else jaxpr)
