"""Runs a program in float64 at its inputs and at nearby points, and records every step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxops._src.core.dtypes import is_inexact, is_key
from jaxops._src.debugging.interpreter import Interpreter
from jaxops._src.debugging.places import Place, call_site
from jaxops._src.programs import precision
from jaxops._src.programs.control_flow import has_own_rule
from jaxops._src.programs.guard.primitive import without_derivative
from jaxops._src.programs.guard.primitives import MOVES
from jaxops._src.programs.jaxprs import evaluate, merged, opened, picked, traced
from jaxops._src.programs.lines import OURS

_Function = Callable[[list[Any]], list[Any]]
#: A function, and which of its results are always zero.
_Widened = tuple[_Function, list[bool]]


@dataclass(eq=False)
class Node:
    """One array of the program."""

    array: Any
    nearby: Sequence[Any] = ()
    """Its values at the nearby points; none if it does not move."""
    has_tangent: bool = False
    """Whether autodiff takes it to move."""
    is_held: bool = False
    """Whether it would move otherwise without some `stop_gradient`."""
    step: "Step | None" = None
    """What made it."""


class Step(NamedTuple):
    """A primitive, a custom rule, or what a loop does with its arrays."""

    place: Place
    operands: Sequence[Node]
    results: Sequence[Node]
    pull_back: Callable[[list[int], dict[int, Any]], list[Any]]
    """From the cotangents of some results, those of the operands in the given places, or `None`."""
    epsilon: float

    @property
    def path(self) -> Any:
        """What tells it from the others, and is the same in each run of one tape."""
        return tuple((id(place.eqn), place.iteration) for place in self.place.outwards())


def is_rule(eqn: Any) -> bool:
    """Whether the equation has a derivative of its own, and is therefore one step."""
    return has_own_rule(eqn) or eqn.primitive.name in ("custom_linear_solve", "guard")


def _vjp(fun: _Function, moving: list[int], used: list[int], *args: Any) -> list[Any]:
    """Takes the operands, and then the cotangents of the used results."""
    operands, cotangents = args[: -len(used)], list(args[-len(used) :])

    def of_moving(*xs: Any) -> list[Any]:
        return picked(fun(merged(operands, moving, xs)), used)

    primals = tuple(picked(operands, moving))
    try:
        return list(jax.vjp(of_moving, *primals)[1](cotangents))
    except NotImplementedError:  # a hijax primitive may have a rule for forward mode alone
        linear = jax.linear_transpose(lambda *ts: jax.jvp(of_moving, primals, ts)[1], *primals)
        return list(linear(cotangents))


def _constant_zeros(program: Any) -> list[bool]:
    """Which results are the zeros that JAX fills in where it has no cotangent."""
    jaxpr, zeros = opened(program)[0], set[Any]()

    def is_zero(v: Any) -> bool:
        return not np.any(v.val) if isinstance(v, Literal) else v in zeros

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in MOVES and all(map(is_zero, eqn.invars)):
            zeros.update(eqn.outvars)
    return list(map(is_zero, jaxpr.outvars))


def _is_same(a: Any, b: Any) -> bool:
    a, b = (jax.random.key_data(x) if is_key(x) else x for x in (a, b))
    return np.array_equal(a, b)


class Tape(Interpreter[Node]):
    """It runs under `cpu_with_float64`. `x64` says whether the user's program has float64."""

    def __init__(self, x64: bool) -> None:
        super().__init__()
        self.steps: list[Step] = []
        #: Whether `stop_gradient` keeps its operand from moving.
        self.holds = True
        self.x64 = x64
        self._functions: dict[Any, _Widened] = {}
        self._epsilons: dict[int, float] = {}

    def constant(self, x: Any, place: Place) -> Node:
        """Widened."""
        return Node(precision.wide(x))

    def step(self, eqn: Any, inputs: list[Node], place: Place) -> list[Node]:
        """What `stop_gradient` holds stays where it is, since that is meant."""
        name = eqn.primitive.name
        if name == "stop_gradient" and self.holds:
            site = call_site(eqn, OURS[:1])  # `guard` calls it too, and supplies the derivative
            if not (isinstance(site, tuple) and site[0] is without_derivative.__code__):
                return [Node(x.array, is_held=bool(x.nearby) or x.is_held) for x in inputs]
        is_forked = name == "cond" and bool(inputs[0].nearby)
        if is_rule(eqn) or is_forked or not any(x.nearby for x in inputs):
            return self.primitive(eqn, inputs, place)
        return super().step(eqn, inputs, place)

    def _widened(self, eqn: Any, key: Any, fun: Callable[..., Any], types: Any) -> _Widened:
        """A custom rule is traced as the user would trace it, and only then runs in float64."""
        if (id(eqn), key) not in self._functions:
            with jax.enable_x64(self.x64):
                program = traced(fun, types)
            wide, zeros = partial(precision.in_float64, program), _constant_zeros(program)
            self._functions[id(eqn), key] = jax.jit(wide) if self.subprograms(eqn) else wide, zeros
        return self._functions[id(eqn), key]

    def primitive(self, eqn: Any, inputs: list[Node], place: Place) -> list[Node]:
        """One step."""
        types = [v.aval for v in eqn.invars]

        def pull_back(moving: list[int], cotangents: dict[int, Any]) -> list[Any]:
            vjp = partial(_vjp, lambda xs: evaluate(eqn, *xs), moving, list(cotangents))
            of_results = [eqn.outvars[i].aval for i in cotangents]
            wide, zeros = self._widened(eqn, (*moving, None, *cotangents), vjp, types + of_results)
            found = wide([*(x.array for x in inputs), *cotangents.values()])
            return [None if is_zero else g for g, is_zero in zip(found, zeros, strict=True)]

        if id(eqn) not in self._epsilons:
            self._epsilons[id(eqn)] = precision.epsilon(eqn)
        fun: _Function = partial(precision.wide_step, eqn)
        if self.subprograms(eqn):
            fun = self._widened(eqn, (), partial(evaluate, eqn), types)[0]
        return self._record(fun, inputs, place, pull_back, self._epsilons[id(eqn)])

    def _record(
        self,
        fun: _Function,
        inputs: Sequence[Node],
        place: Place,
        pull_back: Any = None,
        epsilon: float = 2.0**-52,
    ) -> list[Node]:
        arrays = [x.array for x in inputs]
        count = max((len(x.nearby) for x in inputs), default=0)
        nearby = [fun([x.nearby[k] if x.nearby else x.array for x in inputs]) for k in range(count)]
        results = [Node(y, others) for y, *others in zip(fun(arrays), *nearby, strict=True)]

        def by_autodiff(moving: list[int], cotangents: dict[int, Any]) -> list[Any]:
            return _vjp(fun, moving, list(cotangents), *arrays, *cotangents.values())

        step = Step(place, inputs, results, pull_back or by_autodiff, epsilon)
        self.steps += [step] * bool(count)
        for y in results:
            y.step, y.is_held = step if count else None, any(x.is_held for x in inputs)
            if is_inexact(jax.typeof(y.array)):
                y.has_tangent = any(x.has_tangent for x in inputs)
            elif all(_is_same(y.array, other) for other in y.nearby):
                y.nearby = ()
        return results

    def rows(self, x: Node, place: Place) -> Callable[[int], Node]:
        """All in one step."""
        return self._record(lambda xs: list(jnp.unstack(xs[0])), [x], place).__getitem__

    def stack(self, rows: Sequence[Node], aval: Any, place: Place) -> Node:
        """One step."""
        if not rows:
            return self.constant(jnp.zeros(aval.shape, aval.dtype), place)
        return self._record(lambda xs: [jnp.stack(xs)], rows, place)[0]

    def goes_on(self, going: Node) -> bool:
        """A nearby point may need more turns."""
        return any(np.any(flags) for flags in (going.array, *going.nearby))

    def select(self, going: Node, new: Node, old: Node, place: Place) -> Node:
        """Autodiff does not pass through a turn that only nearby points take."""
        if new is old or (np.all(going.array) and not going.nearby):
            return new
        if not np.any(going.array):
            new = Node(new.array, new.nearby)

        def choose(xs: list[Any]) -> list[Any]:
            flags = jnp.expand_dims(xs[0], range(jnp.ndim(xs[0]), jnp.ndim(xs[1])))
            return [jnp.where(flags, xs[1], xs[2])]

        return self._record(choose, [going, new, old], place)[0]
