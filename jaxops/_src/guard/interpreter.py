"""Runs the jaxpr of a derivative, and cancels the NaNs whose right value is known.

Along one path of the chain rule, an entry that is left out cancels any pole. A zero partial
derivative cancels only the pole of a square root, and only if it lies between that root and the
inputs. Where an operand of the function's equation is infinite already, any zero cancels.

To apply that, each tangent or cotangent carries up to two masks, which `Tracked` describes.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.sharding import is_unreduced
from jaxops._src.guard.kinds import UNCERTAIN_ZEROS, Kind, KindAnalysis, as_factor, is_product
from jaxops._src.guard.masks import SPREADING, Mask, both, either, full, spread
from jaxops._src.guard.products import Factor, product
from jaxops._src.jaxprs import primitives
from jaxops._src.jaxprs.control_flow import Subprogram, is_inlined, is_opaque, rebuild, subprograms
from jaxops._src.jaxprs.rewriting import AnyJaxpr, array_type, evaluate, rewrite


class Mode(Enum):
    """What the jaxpr computes, which decides the zeros that cancel a square root's pole."""

    REVERSE = auto()
    """Cotangents. They meet the pole first, and a zero partial derivative cancels it later."""
    FORWARD = auto()
    """Tangents. A tangent that is zero when it meets the pole cancels it."""
    HIGHER = auto()
    """A higher derivative. No computed zero cancels, or `sqrt(x⁴)` would get no curvature."""
    RULE = auto()
    """The backward rule of an op. By the ops' convention, each zero cotangent cancels any pole."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tracked:
    """An array in the interpreter. Only a tangent or cotangent has masks, as its mode needs."""

    value: Any
    kind: Kind = field(metadata={"static": True})
    live: Mask | None = None
    """The entries that the function does not leave out, by a `where`, an index or a zero factor."""
    pole: Mask | None = None
    """The entries that are not finite, and that no computed zero cancels.

    A cotangent that has passed no square root needs no such mask, since its kind tells: if it has
    passed a pole, no computed zero cancels any of its entries. In forward mode the mask also marks
    zeros that must not cancel a root's pole, such as the tangent of a norm at zero, which is only
    a subgradient."""


def _is_derivative(x: Tracked) -> bool:
    return x.kind >= Kind.DERIVATIVE and is_inexact(jax.typeof(x.value))


@dataclass(frozen=True)
class GuardInterpreter:
    """Runs a jaxpr and the jaxprs inside it on `Tracked` arrays."""

    analysis: KindAnalysis
    mode: Mode
    allowed: Mask = True
    """Whether anything may be cancelled. It is false if the loss is not finite."""

    def run(self, closed: AnyJaxpr, inputs: Sequence[Tracked]) -> list[Tracked]:
        """The results of a jaxpr."""
        found = self.analysis.kinds_in(closed, [x.kind for x in inputs])
        of_equations = zip(found.operands, found.results, strict=True)

        def rule(eqn: JaxprEqn, operands: list[Tracked]) -> list[Tracked]:
            given, kinds = next(of_equations)
            results = self._equation(eqn, list(map(self.as_kind, operands, given)), kinds)
            return list(map(self.as_kind, results, kinds))

        outputs = rewrite(closed, rule, inputs, lambda x: Tracked(x, Kind.CONSTANT))
        return [replace(x, kind=kind) for x, kind in zip(outputs, found.outputs, strict=True)]

    def as_kind(self, x: Tracked, kind: Kind) -> Tracked:
        """`x` with another kind, and the masks for that kind.

        If `x` has no masks yet, like a cotangent from outside, its zeros count as left out.
        """
        if not _is_derivative(found := Tracked(x.value, kind)):
            return found
        value = self.cleared(x)
        if is_unreduced(jax.typeof(value)):
            return Tracked(value, kind, *self._masks(kind, lambda: True, lambda: True))
        masks = self._masks(
            kind,
            lambda: value != 0 if x.live is None else x.live,
            lambda: ~jnp.isfinite(value) if x.pole is None else x.pole,
        )
        return Tracked(value, kind, *masks)

    def cleared(self, x: Tracked) -> Any:
        """The array, with true zeros if its kind is `ZEROS`: a product may have made them NaN."""
        if x.kind != Kind.ZEROS or is_unreduced(jax.typeof(x.value)):
            return x.value
        return jnp.where(self.allowed, jnp.zeros_like(x.value), x.value)

    def _masks(
        self, kind: Kind, live: Callable[[], Any], pole: Callable[[], Any]
    ) -> tuple[Any, Any]:
        """Computes each of the two masks if a derivative of this kind has it in this mode."""
        if self.mode == Mode.RULE:
            return None, None
        return live(), pole() if self.mode != Mode.REVERSE or kind >= Kind.PAST_ROOT else None

    def _equation(self, eqn: JaxprEqn, operands: list[Tracked], kinds: list[Kind]) -> list[Tracked]:
        given = [x.kind for x in operands]
        if not any(kind >= Kind.DERIVATIVE for kind in (*given, *kinds)):
            return list(map(Tracked, evaluate(eqn, *(x.value for x in operands)), kinds))
        if eqn.primitive.name == "guard":
            return eqn.params["computation"].interpret(operands, self.allowed)
        if subs := subprograms(eqn):
            return self._control_flow(eqn, subs[-1], operands, kinds)
        if any(is_unreduced(v.aval) for v in (*eqn.invars, *eqn.outvars)):
            results = zip(evaluate(eqn, *(x.value for x in operands)), kinds, strict=True)
            return [Tracked(y, kind, True, True) for y, kind in results]
        if is_product(eqn, given):
            return [self._product(eqn, operands, kinds[0])]
        if is_opaque(eqn) and self.mode != Mode.RULE:
            message = f"guard: cannot see into `{eqn.primitive.name}`, and leaves its NaNs alone"
            warnings.warn(message, stacklevel=1)
        return self._linear(eqn, operands, kinds)

    def _control_flow(
        self, eqn: JaxprEqn, last: Subprogram, operands: list[Tracked], kinds: list[Kind]
    ) -> list[Tracked]:
        """Rebuilds a call, a branch or a loop, with the masks as further operands and results."""

        def run(sub: Subprogram, allowed: Any, inputs: list[Tracked]) -> list[Tracked]:
            inner = self if allowed is None else replace(self, allowed=allowed)
            results = inner.run(sub.jaxpr, inputs)
            if sub.is_condition or is_inlined(eqn):
                return results
            return list(map(inner._packed, results, kinds))

        given = [x.kind for x in operands]
        entering = dict(zip(last.operands, self.analysis.input_kinds(last, given), strict=True))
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

    def _factor(self, eqn: JaxprEqn, position: int, operands: list[Tracked]) -> Factor:
        """Says for one operand of a product what its zeros cancel, and what cancels its poles."""
        x, v = operands[position], eqn.invars[position]
        is_divisor = position not in primitives.PRODUCTS[eqn.primitive.name]
        value, is_reverse = jnp.asarray(x.value, array_type(v).dtype), self.mode == Mode.REVERSE
        if _is_derivative(x):
            live = True if x.live is None else x.live
            meets_zeros = is_reverse and x.kind == Kind.JUST_PAST_ROOT
            pole = (not is_reverse or x.kind > Kind.DERIVATIVE) if x.pole is None else x.pole
            return Factor(value, x.kind, live, pole, x.live is None, is_divisor, meets_zeros)
        kind = Kind.SINGULAR if self.mode == Mode.RULE else as_factor(eqn, position, x.kind)
        pole = jnp.isinf(value) if kind == Kind.UNBOUNDED else kind > Kind.UNBOUNDED
        if kind == Kind.ROOT_POLE and self.mode == Mode.FORWARD:
            tangent = operands[1 - position]  # its zeros cancel the pole, unless they are marked
            pole = False if tangent.pole is None else tangent.pole
        is_flat = is_reverse and not is_divisor and kind in (Kind.EXPONENTIAL, Kind.UNBOUNDED)
        factor = Factor(value, kind, True, pole, is_flat, is_divisor)
        return factor._replace(live=~factor.zero()) if kind <= Kind.CONSTANT else factor

    def _product(self, eqn: JaxprEqn, operands: list[Tracked], kind: Kind) -> Tracked:
        """The product of a tangent or cotangent with a partial derivative, and its masks."""
        is_entrywise = eqn.primitive.name in ("mul", "div")
        # A literal that is finite and not zero changes no mask, and has nothing to cancel.
        for v, other in zip(eqn.invars, operands[::-1], strict=True) if is_entrywise else ():
            if isinstance(v, Literal) and np.all(np.isfinite(v.val) & (v.val != 0)):
                return replace(other, value=evaluate(eqn, *(x.value for x in operands))[0])
        a, b = (self._factor(eqn, position, operands) for position in (0, 1))
        y, live = product(eqn, a, b, [x.value for x in operands[2:]], self.allowed)
        factor, derivative = sorted((a, b), key=lambda x: x.kind)
        is_root, is_forward = factor.kind == Kind.ROOT_POLE, self.mode == Mode.FORWARD

        def live_in_forward_mode() -> Mask:
            """An exponential that is 0 stays 0 nearby, so it leaves its entry out."""
            is_flat = factor.kind in (Kind.EXPONENTIAL, Kind.UNBOUNDED) and not factor.is_divisor
            return both(live, ~factor.zero() | (y != 0)) if is_flat and is_entrywise else live

        def pole() -> Mask:
            if is_root and self.mode == Mode.REVERSE:
                # A zero may still cancel this root's pole, unless the cotangent has met a pole
                # before: two square roots in a row are a higher root.
                causes = [derivative._replace(pole=derivative.kind > Kind.DERIVATIVE)]
            elif is_entrywise or self.mode == Mode.REVERSE:
                causes = [derivative, factor._replace(pole=is_root or factor.pole)]
            else:
                return ~jnp.isfinite(y)
            found = (both(x.pole, x.bad()) if is_entrywise else x.has_pole() for x in causes)
            is_lost = both(either(*found), ~jnp.isfinite(y))
            if not (is_entrywise and is_forward):
                return is_lost
            is_uncertain = either(is_root and factor.bad(), both(derivative.pole, ~factor.zero()))
            return either(is_lost, both(is_uncertain, y == 0))

        masks = self._masks(kind, live_in_forward_mode if is_forward else lambda: live, pole)
        return Tracked(y, kind, *masks)

    def _linear(self, eqn: JaxprEqn, operands: list[Tracked], kinds: list[Kind]) -> list[Tracked]:
        """Any other equation. An operand without masks is live, except for its constant zeros."""
        name = eqn.primitive.name
        is_summed = name in SPREADING - primitives.PARALLEL
        values = [self.cleared(x) if is_summed else x.value for x in operands]
        results = evaluate(eqn, *values)
        if not any(map(_is_derivative, outputs := list(map(Tracked, results, kinds)))):
            return outputs

        def live_of(x: Tracked) -> Mask:
            if x.live is not None:
                return x.live
            is_constant = x.kind == Kind.CONSTANT and is_inexact(jax.typeof(x.value))
            if is_constant and name not in primitives.CLIPS:
                return jnp.asarray(x.value) != 0
            return x.kind > Kind.CONSTANT

        def spread_of(masks: list[Mask]) -> list[Mask]:
            if name == "select_n" and operands[0].kind >= Kind.DERIVATIVE:
                # The condition tests a cotangent, as in a custom rule, so it leaves nothing out.
                return [either(*masks[1:])]
            return spread(eqn, values, masks, results)

        def live() -> list[Mask]:
            found = spread_of(list(map(live_of, operands)))
            return [either(found[0], results[0] != 0)] if name in primitives.CLIPS else found

        def pole_of(x: Tracked) -> Mask:
            if x.pole is not None:
                return x.pole
            return _is_derivative(x) and x.kind > Kind.DERIVATIVE and ~jnp.isfinite(x.value)

        def pole() -> list[Mask]:
            if eqn.params.get("name") == UNCERTAIN_ZEROS and self.mode == Mode.FORWARD:
                return live()
            return spread_of(list(map(pole_of, operands)))

        masks = (each or [None] * len(results) for each in self._masks(max(kinds), live, pole))
        return list(map(Tracked, results, kinds, *masks))


def guarded(fun: Callable[[Any], Any], g: Any) -> Any:
    """`fun(g)` for a backward rule. A zero from `g`, times or over anything else, gives zero."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(g)
    inputs = [Tracked(x, Kind.DERIVATIVE) for x in jax.tree.leaves(g)]
    interpreter = GuardInterpreter(KindAnalysis(jaxpr), Mode.RULE)
    results = map(interpreter.cleared, interpreter.run(jaxpr, inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
