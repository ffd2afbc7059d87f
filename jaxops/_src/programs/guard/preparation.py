"""Rewrites a function before it is differentiated, inside its loops and branches too.

Each equation is offered to `corrections`, with operands that know how they were made.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.control_flow import (
    Subprogram,
    equations,
    has_own_rule,
    has_side_effects,
    is_inlined,
    is_plain_call,
    rebuild,
    subprograms,
)
from jaxops._src.programs.guard.corrections import corrected_operands, corrected_result
from jaxops._src.programs.guard.hijax_rules import is_a_users_hijax, with_both_rules
from jaxops._src.programs.guard.kinds import Analysis, Kind
from jaxops._src.programs.guard.masks import full
from jaxops._src.programs.guard.neighbourhood import (
    EQUALITIES,
    Question,
    Variable,
    answer,
    hits_a_pole,
    nearby,
    sensitivity,
    stays_zero,
)
from jaxops._src.programs.jaxprs import as_function, evaluate, rewrite, traced

#: The questions whose answers go into loops and branches, by name.
_QUESTIONS = {each.__name__: each for each in (hits_a_pole, nearby, sensitivity, stays_zero)}
#: An array and some of its answers, as a pytree.
_Packed = tuple[Any, dict[str, Any]]


@dataclass
class _Preparation:
    """One pass over a jaxpr and those inside it."""

    analysis: Analysis
    changed: bool = False
    checkpoints: int = 0
    """How many lie around the equation. Inside one, JAX does not use a hijax backward rule."""

    def run(self, closed: Any, inputs: Sequence[Variable]) -> list[Variable]:
        """The results of a jaxpr."""
        kinds = iter(self.analysis.flow(closed, [x.kind for x in inputs]).results)

        def rule(eqn: Any, operands: list[Variable]) -> list[Variable]:
            return self._equation(eqn, operands, next(kinds))

        return rewrite(closed, rule, inputs, lambda x: Variable(x, Kind.FIXED))

    def _equation(self, eqn: Any, operands: list[Variable], kinds: list[Kind]) -> list[Variable]:
        if is_plain_call(eqn):
            return self.run(subprograms(eqn)[0].jaxpr, operands)
        is_differentiated = max(kinds, default=Kind.FIXED) > Kind.FIXED
        inside = None
        is_a_call = eqn.primitive.name == "remat2" or eqn.params.get("branches_platforms")
        if (is_a_call or has_own_rule(eqn)) and not has_side_effects(eqn):
            inside = functools.cache(lambda: self._opened(eqn, operands))
        if eqn.primitive.name == "jit" or not is_inlined(eqn):
            made = self._control_flow(eqn, operands, kinds)
            return [replace(y, place=i, inside=inside) for i, y in enumerate(made)]
        new = corrected_operands(eqn, operands) if is_differentiated else {}
        values = [new.get(i, x.value) for i, x in enumerate(operands)]
        if is_differentiated and is_a_users_hijax(eqn) and not self.checkpoints:
            results, self.changed = with_both_rules(eqn, values), True
        else:
            results = evaluate(eqn, *values)
        made = [
            Variable(y, kind, eqn, operands, i, inside)
            for i, (y, kind) in enumerate(zip(results, kinds, strict=True))
        ]
        if len(made) == 1 and made[0].is_differentiated:
            made[0].value = corrected_result(made[0])
            self.changed |= bool(new) or made[0].value is not results[0]
        return made

    def _opened(self, eqn: Any, operands: list[Variable]) -> list[Variable]:
        """The results of a call once more, only to ask questions about them."""
        sub = subprograms(eqn)[-1]
        inputs = [replace(x, value=lax.stop_gradient(x.value)) for x in operands]
        return _Preparation(self.analysis).run(sub.jaxpr, [inputs[i] for i in sub.operands])

    def _control_flow(
        self, eqn: Any, operands: list[Variable], kinds: list[Kind]
    ) -> list[Variable]:
        """Rebuilds it. Answers enter with the operands that it does not carry.

        A condition keeps `nearby` on its way out too, and from one iteration to the next.
        """
        subs = subprograms(eqn)
        inner = [each for sub in subs for each in equations(sub.jaxpr)]
        compares = any(
            each.primitive.name in EQUALITIES and is_inexact(each.invars[0].aval) for each in inner
        )
        has_points = compares or any(answer(nearby, x) is not None for x in operands)

        def packed(x: Variable, questions: Sequence[Question] = ()) -> _Packed:
            answers = {each.__name__: answer(each, x) for each in questions}
            if has_points and getattr(jax.typeof(x.value), "dtype", None) == jnp.bool_:
                near = answer(nearby, x)
                answers["nearby"] = full(x.value if near is None else near, x.value)
            return x.value, {
                name: full(found, x.value) if name in ("hits_a_pole", "stays_zero") else found
                for name, found in answers.items()
                if found is not None and found is not False
            }

        def unpacked(x: _Packed, kind: Kind) -> Variable:
            return Variable(x[0], kind, answers={_QUESTIONS[name]: a for name, a in x[1].items()})

        def run(sub: Subprogram, _: Any, inputs: list[_Packed]) -> list[Any]:
            entering = [given[i] for i in sub.operands]
            results = self.run(sub.jaxpr, list(map(unpacked, inputs, entering)))
            return [results[0].value] if sub.is_condition else list(map(packed, results))

        last, given = subs[-1], [x.kind for x in operands]
        for i, kind in zip(last.operands, self.analysis.inputs(last, given), strict=True):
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
    fun: Callable[..., list[Any]], types: Sequence[Any], kinds: Sequence[Kind]
) -> Callable[..., list[Any]]:
    """`fun`, ready to be differentiated, for arguments of these types and kinds."""
    program = traced(fun, types)
    preparation = _Preparation(Analysis(program, results_are_values=True))

    def rewritten(*inputs: Any) -> list[Any]:
        return [y.value for y in preparation.run(program, list(map(Variable, inputs, kinds)))]

    new = traced(rewritten, types)
    return as_function(new if preparation.changed else program)
