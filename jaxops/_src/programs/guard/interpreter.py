"""Runs the program of a derivative, and cancels the NaNs whose right value is known.

Along one path of the chain rule, a pole (an infinite slope at finite operands) is cancelled by an
entry that is left out, and by a zero slope between it and the inputs. A zero that is computed
between it and the result cancels nothing, since the limit can be anything. Where an operand of the
function's step is infinite already, any zero cancels.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.sharding import is_unreduced
from jaxops._src.programs.control_flow import (
    Subprogram,
    is_inlined,
    is_opaque,
    rebuild,
    subprograms,
)
from jaxops._src.programs.guard import primitives
from jaxops._src.programs.guard.kinds import Analysis, Kind, as_slope, is_product
from jaxops._src.programs.guard.masks import Mask, both, either, full, spread
from jaxops._src.programs.guard.products import Factor, product
from jaxops._src.programs.jaxprs import evaluate, rewrite


class Mode(Enum):
    """What the program computes, which decides the zeros that cancel a pole."""

    REVERSE = auto()
    """Cotangents. A zero slope comes after the pole, and cancels it."""
    FORWARD = auto()
    """Tangents. A zero tangent comes before the pole, and cancels it."""
    HIGHER = auto()
    """A higher derivative. A zero slope cancels no pole, or `sqrt(x⁴)` would get no curvature."""
    RULE = auto()
    """The backward rule of an op. By the ops' convention, each zero cotangent cancels."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tracked:
    """A value of the program. Only a derivative has masks, and only those that its mode needs."""

    value: Any
    kind: Kind = field(metadata={"static": True})
    live: Mask | None = None
    """The entries that are not left out."""
    pole: Mask | None = None
    """Where, if the value is not finite, a pole may be the cause."""


def _is_derivative(x: Tracked) -> bool:
    return x.kind >= Kind.DERIVATIVE and is_inexact(jax.typeof(x.value))


@dataclass(frozen=True)
class Interpreter:
    """One run of a program."""

    analysis: Analysis
    mode: Mode
    allowed: Mask = True
    """Whether anything may be cancelled."""

    def run(self, closed: Any, inputs: Sequence[Tracked]) -> list[Tracked]:
        """The results of a jaxpr."""
        flow = self.analysis.flow(closed, [x.kind for x in inputs])
        steps = zip(flow.operands, flow.results, strict=True)

        def rule(eqn: Any, operands: list[Tracked]) -> list[Tracked]:
            given, kinds = next(steps)
            results = self._step(eqn, list(map(self.as_kind, operands, given)), kinds)
            return list(map(self.as_kind, results, kinds))

        outputs = rewrite(closed, rule, inputs, lambda x: Tracked(x, Kind.FIXED))
        return [replace(x, kind=kind) for x, kind in zip(outputs, flow.outputs, strict=True)]

    def as_kind(self, x: Tracked, kind: Kind) -> Tracked:
        """`x` as another kind. If a derivative begins with it, its zeros count as left out."""
        if not _is_derivative(found := Tracked(x.value, kind)):
            return found
        value = self.cleared(x)
        if is_unreduced(jax.typeof(value)):
            return Tracked(value, kind, *self._needed(lambda: True, lambda: True))
        masks = self._needed(
            lambda: value != 0 if x.live is None else x.live,
            lambda: ~jnp.isfinite(value) if x.pole is None else x.pole,
        )
        return Tracked(value, kind, *masks)

    def cleared(self, x: Tracked) -> Any:
        """The value as a derivative. That of an unused result is zero, whatever slopes it met."""
        if x.kind != Kind.ZEROS or is_unreduced(jax.typeof(x.value)):
            return x.value
        return jnp.where(self.allowed, jnp.zeros_like(x.value), x.value)

    def _needed(self, live: Callable[[], Any], pole: Callable[[], Any]) -> tuple[Any, Any]:
        """Computes those of the two masks that the mode follows."""
        return (
            live() if self.mode in (Mode.REVERSE, Mode.HIGHER) else None,
            pole() if self.mode in (Mode.FORWARD, Mode.HIGHER) else None,
        )

    def _step(self, eqn: Any, operands: list[Tracked], kinds: list[Kind]) -> list[Tracked]:
        given = [x.kind for x in operands]
        if not any(kind >= Kind.DERIVATIVE for kind in (*given, *kinds)):
            return list(map(Tracked, evaluate(eqn, *(x.value for x in operands)), kinds))
        if eqn.primitive.name == "guard":
            return eqn.params["plan"].interpret(operands, self.allowed)
        if subs := subprograms(eqn):
            return self._control_flow(eqn, subs[-1], operands, kinds)
        if any(is_unreduced(v.aval) for v in (*eqn.invars, *eqn.outvars)):
            masks = self._needed(lambda: True, lambda: True)
            results = evaluate(eqn, *(x.value for x in operands))
            return [Tracked(y, kind, *masks) for y, kind in zip(results, kinds, strict=True)]
        if is_product(eqn, given):
            return [self._product(eqn, operands, kinds[0])]
        if is_opaque(eqn) and self.mode != Mode.RULE:
            message = f"guard: cannot see into `{eqn.primitive.name}`, and leaves its NaNs alone"
            warnings.warn(message, stacklevel=1)
        return self._linear(eqn, operands, kinds)

    def _control_flow(
        self, eqn: Any, last: Subprogram, operands: list[Tracked], kinds: list[Kind]
    ) -> list[Tracked]:
        def run(sub: Subprogram, allowed: Any, inputs: list[Tracked]) -> list[Tracked]:
            inner = self if allowed is None else replace(self, allowed=allowed)
            results = inner.run(sub.jaxpr, inputs)
            if sub.is_condition or is_inlined(eqn):
                return results
            return list(map(inner._packed, results, kinds))

        given = [x.kind for x in operands]
        entering = dict(zip(last.operands, self.analysis.inputs(last, given), strict=True))
        if not is_inlined(eqn):
            operands = [self._packed(x, entering.get(i, x.kind)) for i, x in enumerate(operands)]
        return rebuild(eqn, run, operands, None if self.allowed is True else self.allowed)

    def _packed(self, x: Tracked, kind: Kind) -> Tracked:
        """`x` with full masks, since all iterations and branches must give the same shapes."""
        x = self.as_kind(x, kind)
        if is_unreduced(jax.typeof(x.value)):
            return Tracked(x.value, kind)
        live, pole = (m if m is None else full(m, x.value) for m in (x.live, x.pole))
        return replace(x, live=live, pole=pole)

    def _factor(self, eqn: Any, place: int, operands: list[Tracked]) -> Factor:
        x, other, v = operands[place], operands[1 - place], eqn.invars[place]
        is_divisor = place not in primitives.PRODUCTS[eqn.primitive.name]
        value, is_rule = jnp.asarray(x.value, v.aval.dtype), self.mode == Mode.RULE
        if _is_derivative(x):
            live = True if x.live is None else x.live
            pole = (is_rule or _is_derivative(other)) if x.pole is None else x.pole
            return Factor(value, x.kind, live, pole, x.live is None, is_divisor)
        kind = Kind.SINGULAR if is_rule else as_slope(eqn, place, x.kind)
        pole = jnp.isinf(value) if kind == Kind.UNBOUNDED else kind == Kind.SINGULAR
        factor = Factor(value, kind, True, pole, False, is_divisor)
        return factor._replace(live=~factor.zero()) if kind <= Kind.FIXED else factor

    def _product(self, eqn: Any, operands: list[Tracked], kind: Kind) -> Tracked:
        is_entrywise = eqn.primitive.name in ("mul", "div")
        for v, other in zip(eqn.invars, operands[::-1], strict=True) if is_entrywise else ():
            if isinstance(v, Literal) and np.all(np.isfinite(v.val) & (v.val != 0)):
                return replace(other, value=evaluate(eqn, *(x.value for x in operands))[0])
        a, b = (self._factor(eqn, place, operands) for place in (0, 1))
        y, live = product(eqn, a, b, [x.value for x in operands[2:]], self.allowed)

        def pole() -> Mask:
            if not is_entrywise:
                return ~jnp.isfinite(y)
            return both(either(*(both(x.pole, x.bad()) for x in (a, b))), ~jnp.isfinite(y))

        return Tracked(y, kind, *self._needed(lambda: live, pole))

    def _linear(self, eqn: Any, operands: list[Tracked], kinds: list[Kind]) -> list[Tracked]:
        """Any other step. What is no derivative counts as live, unless it is a fixed zero."""
        name = eqn.primitive.name
        is_summed = name in primitives.LINEAR - primitives.PARALLEL
        values = [self.cleared(x) if is_summed else x.value for x in operands]
        results = evaluate(eqn, *values)
        if not any(map(_is_derivative, outputs := list(map(Tracked, results, kinds)))):
            return outputs

        def live_of(x: Tracked) -> Mask:
            if x.live is not None:
                return x.live
            is_fixed = x.kind == Kind.FIXED and is_inexact(jax.typeof(x.value))
            if is_fixed and name not in primitives.CLIPS:
                return jnp.asarray(x.value) != 0
            return x.kind > Kind.FIXED

        def spread_of(masks: list[Mask]) -> list[Mask]:
            if name == "select_n" and operands[0].kind >= Kind.DERIVATIVE:
                return [either(*masks[1:])]  # a test for a zero cotangent leaves nothing out
            return spread(eqn, values, masks, results)

        def live() -> list[Mask]:
            found = spread_of(list(map(live_of, operands)))
            return [either(found[0], results[0] != 0)] if name in primitives.CLIPS else found

        def pole() -> list[Mask]:
            return spread_of([x.pole if x.pole is not None else False for x in operands])

        masks = (each or [None] * len(results) for each in self._needed(live, pole))
        return list(map(Tracked, results, kinds, *masks))


def guarded(fun: Callable[[Any], Any], g: Any) -> Any:
    """`fun(g)`, in which a zero that comes from `g`, times or over anything else, is zero."""
    program, shapes = jax.make_jaxpr(fun, return_shape=True)(g)
    inputs = [Tracked(x, Kind.DERIVATIVE) for x in jax.tree.leaves(g)]
    interpreter = Interpreter(Analysis(program), Mode.RULE)
    results = map(interpreter.cleared, interpreter.run(program, inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
