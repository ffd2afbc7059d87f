"""The rules that give a row program the custom derivatives of the function that it comes from.

A custom rule is a pair of Python functions for the full shapes. So JAX differentiates the one
equation at those shapes, and the rows of that jaxpr become a new custom rule.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.marks import OWN_RULE, Note, UserRule, note_of
from jaxops._src.core.rule import mapped_with
from jaxops._src.core.scans import keep_rules, keep_rules_in_jvp
from jaxops._src.core.sharding import vary, varying
from jaxops._src.jaxprs.control_flow import subprograms
from jaxops._src.jaxprs.lines import line_of
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, evaluate, merged, opened, picked, traced
from jaxops._src.rows.graph import Equation, Variable
from jaxops._src.rows.inner import Context, InnerProgram, copies, renamed
from jaxops._src.rows.linearity import Dependence, dependence_of_jaxpr
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.program import Arrays, Evaluation, Part, Rule
from jaxops._src.rows.views import View

_DEEPEST = 3  # of the nested rules that are traced before a derivative needs them


def note_of_rule(eqn: JaxprEqn) -> Note | None:
    """For the custom rule of an op of jaxops or from `rules.define`, the note that says which."""
    notes = map(note_of, opened(subprograms(eqn)[0].jaxpr)[0].eqns)
    return next((x for x in notes if x is OWN_RULE or isinstance(x, UserRule)), None)


class _CustomRule(Rule):
    """What forward and backward rules share."""

    def __init__(self, context: Context, equation: Equation) -> None:
        # The rules that a rule calls are traced only for a higher derivative: they may never end.
        self._equation, self._is_lazy = equation, context.depth > 0
        self._context = context._replace(general=True, depth=context.depth + 1)
        self._inputs = copies(equation.operands)  # an array that is passed twice has two cotangents
        self._outer = dict(zip(self._inputs, equation.operands, strict=True))
        self._floats = [
            i for i, x in enumerate(self._inputs) if is_inexact(x.aval) and not x.is_constant
        ]
        self._function = self._program(subprograms(equation.eqn)[0].jaxpr, [])
        self._note = note_of_rule(equation.eqn)
        """That of an op of jaxops, whose higher derivatives follow its rule too."""
        self._needs = functools.cache(self._find_needs)

    def _program(self, closed: ClosedJaxpr, more: Sequence[Variable]) -> InnerProgram:
        return InnerProgram(self._context, self._equation, closed, [*self._inputs, *more])

    def _traced(self, fun: Callable[..., Any], more: Sequence[Variable]) -> ClosedJaxpr:
        """The jaxpr of `fun(call, floats, more)`, where `call(floats)` evaluates the equation."""

        def flat(*args: Array) -> Any:
            operands, eqn = args[: len(self._inputs)], self._equation.eqn

            def call(floats: Sequence[Array]) -> list[Array]:
                return evaluate(eqn, *merged(operands, self._floats, floats))

            return fun(call, picked(operands, self._floats), list(args[len(operands) :]))

        try:
            with self._equation.eqn.ctx.manager:
                return traced(flat, [x.aval for x in (*self._inputs, *more)])
        except Exception as error:  # JAX says so itself, if a derivative ever needs this rule
            raise Obstacle(Reason.RULE_FAILS, self._equation) from error

    def _results(self, program: InnerProgram, parts: Sequence[Part], first: int = 0) -> list[Part]:
        return [program.result(first + self._equation.results.index(x), view) for x, view in parts]

    def _of_derivative(self, part: Part) -> Iterable[Part]:
        """The parts of the inputs that the derivative needs."""
        raise NotImplementedError

    def _ignores_an_operand(self, read: Sequence[Part]) -> bool:
        """Whether the derivative may need an operand that the value does not."""
        return not {x.variable for x in read}.issuperset(self._inputs)

    def _find_needs(self, part: Part) -> list[Part]:
        found = self._function.needs(self._results(self._function, [part]))
        if part.view is None:
            found += (Part(x, None) for x in self._inputs)
        elif not self._is_lazy:
            try:
                found += self._of_derivative(part)
            except Obstacle as error:
                reason = Reason.RULE_MIXES if error.reason is Reason.MIXES else error.reason
                raise Obstacle(reason, self._equation) from error
        elif self._context.depth <= _DEEPEST and not self._note and self._ignores_an_operand(found):
            with contextlib.suppress(Obstacle):
                found += self._of_derivative(part)
        return list(dict.fromkeys(found))

    def needs(self, part: Part) -> Sequence[Part]:
        """See `Rule`."""
        return [renamed(x, self._outer) for x in self._needs(part)]

    def _arguments(self, parts: Sequence[Part], given: Arrays) -> tuple[list[Part], list[Array]]:
        """The parts that the new rule takes, and their arrays."""
        own = list(dict.fromkeys(x for part in parts for x in self._needs(part)))
        return own, [jnp.asarray(given[renamed(x, self._outer)]) for x in own]

    def _run(self, program: InnerProgram, wanted: Sequence[Part], given: Arrays) -> list[Array]:
        needed = program.needs(wanted)
        constants = {
            x: x.variable.known for x in needed if x.view is None and x.variable.known is not None
        }
        self._check_among(needed, [*constants, *given])
        return program(wanted, constants | dict(given))

    def _check_among(self, needed: Iterable[Part], given: Iterable[Part]) -> None:
        if not set(given).issuperset(needed):
            raise NotImplementedError(
                f"jaxops: the custom rule{line_of(self._equation.path)} has no higher derivative "
                "in `chunk` or `linear_loss`, since that needs other rows than the first one"
            )

    def _value(self, parts: Sequence[Part], own: Sequence[Part], *arrays: Array) -> list[Array]:
        given = dict(zip(own, arrays, strict=True))
        return self._run(self._function, self._results(self._function, parts), given)


def _tangent(y: Array, found: Array | None) -> Any:
    """The tangent that a `custom_jvp` returns, where `None` stands for zeros."""
    aval = jax.typeof(y).to_tangent_aval()
    return ad.zeros_like_aval(aval) if found is None else vary(found, varying(y))


class ForwardRule(_CustomRule):
    """For a `custom_jvp`. It gets the same tangents as in the plain function, whatever it does."""

    @functools.cached_property
    def _derivative(self) -> InnerProgram:
        """From the operands and the tangents of the floats, the results and their tangents."""
        tangents = [Variable(self._inputs[i].aval) for i in self._floats]
        closed = self._traced(lambda call, xs, dxs: jax.jvp(call, [xs], [dxs]), tangents)
        return self._program(closed, tangents)

    @property
    def _primals(self) -> dict[Variable, Variable]:
        """The input that each tangent belongs to."""
        tangents = self._derivative.inputs[len(self._inputs) :]
        return dict(zip(tangents, picked(self._inputs, self._floats), strict=True))

    def _wanted(self, parts: Sequence[Part]) -> list[Part]:
        floats = [x for x in parts if is_inexact(x.variable.aval)]
        count = len(self._equation.results)
        values = self._results(self._derivative, parts)
        return values + self._results(self._derivative, floats, count)

    def _of_derivative(self, part: Part) -> Iterable[Part]:
        return [renamed(x, self._primals) for x in self._derivative.needs(self._wanted([part]))]

    def inner(self, parts: Sequence[Part]) -> Iterable[Evaluation]:
        """See `Rule`."""
        if self._is_lazy or parts[0].view is None:
            return self._function.evaluations(self._results(self._function, parts))
        return self._derivative.evaluations(self._wanted(parts))

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`."""
        own, arrays = self._arguments(parts, given)
        fun = jax.custom_jvp(lambda *xs: self._value(parts, own, *xs))

        @fun.defjvp
        def _(xs: Sequence[Array], dxs: Sequence[Array]) -> tuple[list[Array], list[Any]]:
            names = {x: tangent for tangent, x in self._primals.items()}
            tangents = {
                renamed(x, names): dx for x, dx in zip(own, dxs, strict=True) if x.variable in names
            }
            found = self._run(
                self._derivative, self._wanted(parts), dict(zip(own, xs, strict=True)) | tangents
            )
            ys, dys = found[: len(parts)], iter(found[len(parts) :])
            ys = keep_rules_in_jvp(lambda: fun(*xs)) if self._note else ys
            return ys, [_tangent(y, next(dys) if is_inexact(jax.typeof(y)) else None) for y in ys]

        return fun(*arrays)


class BackwardRule(_CustomRule):
    """For a `custom_vjp`, or any other equation with a backward rule of its own.

    An operand whose rows are those of the result gets its cotangent from the rows of the rule. Any
    other, such as the scale of a norm, gets a sum over the rows, which no single row can form. If
    the rule is linear, its transpose is a forward rule whose rows are independent. JAX transposes
    that back after `vmap` has joined the rows of a chunk.
    """

    def __init__(self, context: Context, equation: Equation) -> None:
        super().__init__(context, equation)
        used = (y for y in equation.results if is_inexact(y.aval) and y.is_used)
        self._cotangents = {y: Variable(y.aval) for y in used}
        self._views = functools.cache(self._find_views)
        self._transposed = functools.cache(self._transpose)

    def _vjp(self, call: Any, floats: list[Array]) -> tuple[list[Array], Callable[..., Any]]:
        def of_floats(floats: list[Array]) -> tuple[list[Array], list[Array]]:
            ys = call(floats)
            return picked(ys, list(map(self._equation.results.index, self._cotangents))), ys

        _, pull_back, ys = jax.vjp(of_floats, floats, has_aux=True)
        return ys, lambda g: pull_back(g)[0]

    @functools.cached_property
    def _both_passes(self) -> ClosedJaxpr:
        """From the operands and the cotangents, the results and the cotangents of the floats."""

        def both_passes(call: Any, floats: list[Array], g: list[Array]) -> Any:
            ys, pull_back = self._vjp(call, floats)
            return ys, pull_back(g)

        return self._traced(both_passes, list(self._cotangents.values()))

    @functools.cached_property
    def _derivative(self) -> InnerProgram:
        return self._program(self._both_passes, list(self._cotangents.values()))

    def _transpose(self, k: int) -> InnerProgram:
        """From the operands and the tangent of the `k`th float, those of the used results."""

        def tangents(call: Any, floats: list[Array], tangent: list[Array]) -> list[Array]:
            ys, pull_back = self._vjp(call, floats)
            ones = [jnp.ones_like(ys[self._equation.results.index(y)]) for y in self._cotangents]
            return jax.vjp(lambda g: pull_back(g)[k], ones)[1](*tangent)[0]

        tangent = [Variable(self._inputs[self._floats[k]].aval)]
        return self._program(self._traced(tangents, tangent), tangent)

    @functools.cached_property
    def _dependence(self) -> list[Dependence]:
        """How the cotangent of each float depends on those of the results."""
        inputs = [Dependence.CONSTANT] * len(self._inputs)
        inputs += [Dependence.LINEAR] * len(self._cotangents)
        found = dependence_of_jaxpr(self._both_passes, inputs)[len(self._equation.results) :]
        # The guard against a zero cotangent times infinity hides that these rules are linear.
        is_linear = _is_linear(self._note) if isinstance(self._note, UserRule) else self._note
        return [Dependence.LINEAR if x and is_linear else x for x in found]

    def _cotangent(self, k: int, view: View | None) -> Part:
        return self._derivative.result(len(self._equation.results) + k, view)

    def _find_views(self, part: Part) -> dict[int, View | None]:
        """The floats whose cotangent has the rows of this part, with the view of each."""
        if part.variable not in self._cotangents:
            return {}
        read = self._function.needs(self._results(self._function, [part]))
        found: dict[int, View | None] = {}
        for k, x in enumerate(picked(self._inputs, self._floats)):
            own = [view for y, view in read if y is x]
            # An operand that the value ignores may have the rows of another.
            own = own or [view for y, view in read if y.shape == x.shape][:1]
            if part.view is None or (len(own) == 1 and own[0] and self._has_rows(k, own[0], part)):
                found[k] = part.view and own[0]
        return {k: view for k, view in found.items() if self._dependence[k]}

    def _has_rows(self, k: int, view: View, part: Part) -> bool:
        """Whether each row of a float's cotangent comes from one row of the part's."""
        if view.moves:
            return False
        try:
            needed = self._derivative.needs([self._cotangent(k, view)])
        except Obstacle:
            return False
        return all(
            x.view == part.view for x in needed if x.variable is self._cotangents[part.variable]
        )

    def _shared(self, part: Part) -> dict[int, Part]:
        """The other floats that get a cotangent, each with the tangent that it gives the part."""
        if part.variable not in self._cotangents:
            return {}
        others = [
            k for k, terms in enumerate(self._dependence) if terms and k not in self._views(part)
        ]
        if any(self._dependence[k] != Dependence.LINEAR for k in others):
            raise Obstacle
        index = list(self._cotangents).index(part.variable)
        return {k: self._transposed(k).result(index, part.view) for k in others}

    def _backward_results(self, part: Part) -> list[Part]:
        return [self._cotangent(k, view) for k, view in self._views(part).items()]

    def _of_derivative(self, part: Part) -> Iterable[Part]:
        wanted = self._results(self._derivative, [part]) + self._backward_results(part)
        found = [
            x for x in self._derivative.needs(wanted) if x.variable not in self._cotangents.values()
        ]
        found += (
            Part(self._inputs[self._floats[k]], view) for k, view in self._views(part).items()
        )
        for k, tangent in self._shared(part).items():
            program = self._transposed(k)
            names = {program.inputs[-1]: self._inputs[self._floats[k]]}
            found += (renamed(x, names) for x in program.needs([tangent]))
        return found

    def _is_traced(self, part: Part) -> bool:
        """Whether the analysis looks at the rule. A whole result needs all operands anyway."""
        return not self._is_lazy and part.view is not None

    def group(self, part: Part) -> Hashable:
        """Results with the same rows of the operands share one call of the backward rule."""
        return tuple(self._views(part).items()) if self._is_traced(part) else part.view

    def inner(self, parts: Sequence[Part]) -> Iterable[Evaluation]:
        """See `Rule`."""
        if not self._is_traced(parts[0]):
            return self._function.evaluations(self._results(self._function, parts))
        wanted = self._results(self._derivative, parts) + self._backward_results(parts[0])
        return self._derivative.evaluations(wanted)

    def is_linear(self, parts: Sequence[Part]) -> bool:
        """See `Rule`."""
        if self._is_lazy or not any(x.variable in self._cotangents for x in parts):
            return True
        return all(x in Dependence.LINEAR for x in self._dependence)

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`."""
        own, arrays = self._arguments(parts, given)

        def forward(*xs: Array) -> tuple[list[Array], Sequence[Array]]:
            if not (self._note and all(x in Dependence.LINEAR for x in self._dependence)):
                wanted = self._results(self._derivative, parts)
                ys = self._run(self._derivative, wanted, dict(zip(own, xs, strict=True)))
                return mapped_with(xs, ys), xs
            # As in the op itself, a higher derivative of the results follows the rule.
            ys = lax.stop_gradient(mapped_with(xs, self._value(parts, own, *lax.stop_gradient(xs))))
            return keep_rules(lambda: self._with_tangents(parts, own, every=True)(ys, xs)), xs

        def backward(xs: Sequence[Array], gs: Sequence[Array]) -> tuple[Array | None, ...]:
            views, wanted = self._views(parts[0]), self._backward_results(parts[0])
            given = dict(zip(own, xs, strict=True))
            for x in self._derivative.needs(wanted):
                if x.variable in self._cotangents.values():  # of a result that another call makes
                    given[x] = vary(
                        jnp.zeros(x.shape, x.variable.aval.dtype), varying(x.variable.aval)
                    )
            given.update(
                (renamed(y, self._cotangents), g)
                for y, g in zip(parts, gs, strict=True)
                if y.variable in self._cotangents
            )
            found = self._run(self._derivative, wanted, given)
            operands = [Part(self._inputs[self._floats[k]], view) for k, view in views.items()]
            self._check_among(operands, own)
            return tuple(map(dict(zip(operands, found, strict=True)).get, own))

        fun = jax.custom_vjp(lambda *xs: mapped_with(xs, self._value(parts, own, *xs)))
        fun.defvjp(forward, backward)
        ys = fun(*arrays)
        if self._is_traced(parts[0]) and not any(map(self._shared, parts)):
            return ys
        return self._with_tangents(parts, own, every=False)(ys, arrays)

    def _with_tangents(self, parts: Sequence[Part], own: Sequence[Part], *, every: bool) -> Any:
        """A function of the results and the operands, which returns the results.

        To their tangents it adds those from the transposed rule: of every float, or of those that
        the rows share.
        """

        def of_float(k: int, part: Part, given: Arrays, dxs: Arrays) -> Array | None:
            operand = self._inputs[self._floats[k]]
            tangents = {x: dx for x, dx in dxs.items() if x.variable is operand}
            if tangents and all(isinstance(dx, SymbolicZero) for dx in tangents.values()):
                return None
            program = self._transposed(k)
            tangents = {renamed(x, {operand: program.inputs[-1]}): dx for x, dx in tangents.items()}
            wanted = program.result(list(self._cotangents).index(part.variable), part.view)
            return self._run(program, [wanted], {**given, **tangents})[0]

        def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
            (ys, xs), (dys, dxs) = primals, tangents
            given, by_part = (dict(zip(own, each, strict=True)) for each in (xs, dxs))
            found = []
            for part, y, dy in zip(parts, ys, dys, strict=True):
                floats = [*self._shared(part), *(self._views(part) if every else ())]
                terms = (of_float(k, part, given, by_part) for k in floats)
                for term in (_tangent(y, x) for x in terms if x is not None):
                    dy = term if isinstance(dy, SymbolicZero) else dy + term
                found.append(dy)
            # The forward rule gives higher derivatives the tangents of the shared floats already.
            return keep_rules_in_jvp(lambda: fun(ys, xs)) if every else ys, found

        fun = jax.custom_jvp(lambda ys, xs: ys)
        fun.defjvp(jvp, symbolic_zeros=True)
        return fun


def _is_linear(note: UserRule) -> bool:
    closed, count = note.backward()
    inputs = [
        Dependence.LINEAR if i < count else Dependence.CONSTANT for i in range(len(closed.in_avals))
    ]
    return all(x in Dependence.LINEAR for x in dependence_of_jaxpr(closed, inputs))
