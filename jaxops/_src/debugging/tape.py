"""Runs a jaxpr in float64 at its inputs and at nearby points, and records every equation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from jaxops._src.core.dtypes import is_inexact, is_key
from jaxops._src.debugging.interpreter import EagerInterpreter
from jaxops._src.debugging.places import Place, call_site
from jaxops._src.guard.primitive import without_derivative
from jaxops._src.jaxprs import precision
from jaxops._src.jaxprs.control_flow import has_own_rule
from jaxops._src.jaxprs.lines import OURS
from jaxops._src.jaxprs.primitives import MOVES
from jaxops._src.jaxprs.rewriting import (
    Atom,
    ClosedJaxpr,
    as_written,
    evaluate,
    merged,
    opened,
    picked,
    traced,
)

_OnList = Callable[[list[Any]], list[Any]]
#: A function, and which of its results are always zero.
_InFloat64 = tuple[_OnList, list[bool]]


@dataclass(eq=False)
class TapeArray:
    """One array of the jaxpr."""

    array: Any
    nearby: Sequence[Any] = ()
    """Its values at the nearby points; none if it is the same there."""
    has_tangent: bool = False
    """Whether autodiff takes it to depend on the differentiated inputs."""
    is_held: bool = False
    """Whether a `stop_gradient` keeps it from changing as it would at the nearby points."""
    record: "Record | None" = None
    """The record that made it."""


class Record(NamedTuple):
    """One operation on the tape: a primitive, a custom rule, or a loop's handling of arrays."""

    place: Place
    operands: Sequence[TapeArray]
    results: Sequence[TapeArray]
    pull_back: Callable[[list[int], dict[int, Any]], list[Any]]
    """From the cotangents of some results, those of the operands at some positions, or `None`."""
    epsilon: float
    """The relative rounding error of the results."""

    @property
    def path(self) -> Any:
        """A key that tells this record from the others, and is the same in each run of one tape."""
        return tuple((id(place.eqn), place.iteration) for place in self.place.outwards())


def is_rule(eqn: JaxprEqn) -> bool:
    """Whether the equation has a derivative of its own, and is therefore one record."""
    return has_own_rule(eqn) or eqn.primitive.name in ("custom_linear_solve", "guard")


def _vjp(fun: _OnList, differentiated: list[int], used: list[int], *args: Any) -> list[Any]:
    """Takes the operands, and then the cotangents of the used results."""
    operands, cotangents = args[: -len(used)], list(args[-len(used) :])

    def of_differentiated(*xs: Any) -> list[Any]:
        return picked(fun(merged(operands, differentiated, xs)), used)

    primals = tuple(picked(operands, differentiated))
    try:
        return list(jax.vjp(of_differentiated, *primals)[1](cotangents))
    except NotImplementedError:  # a hijax primitive may have a rule for forward mode alone
        linear = jax.linear_transpose(
            lambda *ts: jax.jvp(of_differentiated, primals, ts)[1], *primals
        )
        return list(linear(cotangents))


def _constant_zeros(closed: ClosedJaxpr) -> list[bool]:
    """Which results are the zeros that JAX fills in where it has no cotangent.

    Unlike `guard`'s `Kind.ZEROS`, a product with such zeros does not count, since it may be NaN.
    """
    jaxpr, zeros = opened(closed)[0], set[Var]()

    def is_zero(v: Atom) -> bool:
        return not np.any(v.val) if isinstance(v, Literal) else v in zeros

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in MOVES and all(map(is_zero, eqn.invars)):
            zeros.update(eqn.outvars)
    return list(map(is_zero, jaxpr.outvars))


def _is_same(a: Any, b: Any) -> bool:
    a, b = (jax.random.key_data(x) if is_key(x) else x for x in (a, b))
    return np.array_equal(a, b)


class Tape(EagerInterpreter[TapeArray]):
    """Records a run, under `cpu_with_float64`. `x64` says whether the user has enabled float64."""

    def __init__(self, x64: bool) -> None:
        super().__init__()
        self.records: list[Record] = []
        #: Whether `stop_gradient` holds its operand at its value, at the nearby points too.
        self.holds = True
        self.x64 = x64
        self._functions: dict[Any, _InFloat64] = {}
        self._epsilons: dict[int, float] = {}

    def constant(self, x: Any, place: Place) -> TapeArray:
        """A constant is upcast to float64."""
        return TapeArray(precision.upcast(x))

    def equation(self, eqn: JaxprEqn, inputs: list[TapeArray], place: Place) -> list[TapeArray]:
        """The result of `stop_gradient` is the same at nearby points, since the user means that."""
        name = eqn.primitive.name
        if name == "stop_gradient" and self.holds:
            site = call_site(eqn, OURS[:1])  # `guard` calls it too, and supplies the derivative
            if not (isinstance(site, tuple) and site[0] is without_derivative.__code__):
                return [TapeArray(x.array, is_held=bool(x.nearby) or x.is_held) for x in inputs]
        is_forked = name == "cond" and bool(inputs[0].nearby)
        if is_rule(eqn) or is_forked or not any(x.nearby for x in inputs):
            return self.primitive(eqn, inputs, place)
        return super().equation(eqn, inputs, place)

    def _in_float64(
        self, eqn: JaxprEqn, key: Any, fun: Callable[..., Any], types: Any
    ) -> _InFloat64:
        """A custom rule is traced as the user would trace it, and only then runs in float64."""
        if (id(eqn), key) not in self._functions:
            # JAX caches a rule's jaxpr with the line of its first trace, which later searches name.
            with jax.enable_x64(self.x64), as_written(eqn):
                jaxpr = traced(fun, types)
            precise, zeros = partial(precision.in_float64, jaxpr), _constant_zeros(jaxpr)
            self._functions[id(eqn), key] = (
                jax.jit(precise) if self.subprograms(eqn) else precise,
                zeros,
            )
        return self._functions[id(eqn), key]

    def primitive(self, eqn: JaxprEqn, inputs: list[TapeArray], place: Place) -> list[TapeArray]:
        """Makes one record."""
        types = [v.aval for v in eqn.invars]

        def pull_back(differentiated: list[int], cotangents: dict[int, Any]) -> list[Any]:
            vjp = partial(_vjp, lambda xs: evaluate(eqn, *xs), differentiated, list(cotangents))
            of_results = [eqn.outvars[i].aval for i in cotangents]
            precise, zeros = self._in_float64(
                eqn, (*differentiated, None, *cotangents), vjp, types + of_results
            )
            found = precise([*(x.array for x in inputs), *cotangents.values()])
            return [None if is_zero else g for g, is_zero in zip(found, zeros, strict=True)]

        if id(eqn) not in self._epsilons:
            self._epsilons[id(eqn)] = precision.epsilon(eqn)
        fun: _OnList = partial(precision.evaluate_in_float64, eqn)
        if self.subprograms(eqn):
            fun = self._in_float64(eqn, (), partial(evaluate, eqn), types)[0]
        return self._record(fun, inputs, place, pull_back, self._epsilons[id(eqn)])

    def _record(
        self,
        fun: _OnList,
        inputs: Sequence[TapeArray],
        place: Place,
        pull_back: Any = None,
        epsilon: float = 2.0**-52,
    ) -> list[TapeArray]:
        arrays = [x.array for x in inputs]
        count = max((len(x.nearby) for x in inputs), default=0)
        nearby = [fun([x.nearby[k] if x.nearby else x.array for x in inputs]) for k in range(count)]
        results = [TapeArray(y, others) for y, *others in zip(fun(arrays), *nearby, strict=True)]

        def by_autodiff(differentiated: list[int], cotangents: dict[int, Any]) -> list[Any]:
            return _vjp(fun, differentiated, list(cotangents), *arrays, *cotangents.values())

        record = Record(place, inputs, results, pull_back or by_autodiff, epsilon)
        self.records += [record] * bool(count)
        for y in results:
            y.record, y.is_held = record if count else None, any(x.is_held for x in inputs)
            if is_inexact(jax.typeof(y.array)):
                y.has_tangent = any(x.has_tangent for x in inputs)
            elif all(_is_same(y.array, other) for other in y.nearby):
                y.nearby = ()
        return results

    def rows(self, x: TapeArray, place: Place) -> Callable[[int], TapeArray]:
        """One record unstacks all the rows."""
        return self._record(lambda xs: list(jnp.unstack(xs[0])), [x], place).__getitem__

    def stack(self, rows: Sequence[TapeArray], aval: ShapedArray, place: Place) -> TapeArray:
        """One record stacks all the rows."""
        if not rows:
            return self.constant(jnp.zeros(aval.shape, aval.dtype), place)
        return self._record(lambda xs: [jnp.stack(xs)], rows, place)[0]

    def goes_on(self, going: TapeArray) -> bool:
        """A nearby point may need more iterations."""
        return any(np.any(flags) for flags in (going.array, *going.nearby))

    def select(self, going: TapeArray, new: TapeArray, old: TapeArray, place: Place) -> TapeArray:
        """Autodiff does not pass through an iteration that only nearby points take."""
        if new is old or (np.all(going.array) and not going.nearby):
            return new
        if not np.any(going.array):
            new = TapeArray(new.array, new.nearby)

        def choose(xs: list[Any]) -> list[Any]:
            flags = jnp.expand_dims(xs[0], range(jnp.ndim(xs[0]), jnp.ndim(xs[1])))
            return [jnp.where(flags, xs[1], xs[2])]

        return self._record(choose, [going, new, old], place)[0]
