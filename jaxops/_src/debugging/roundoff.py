"""Runs a jaxpr in its own dtypes beside float64, and records what each equation loses.

An entry that is far from its value in float64 is set right before the next equation reads it. So
each loss is recorded once, where it happens. To see what some of the losses do to the outputs, the
jaxpr runs again in float64 with only those added.

Comparisons, indices and branches are always those of float64. A rounding that tips a near tie, as
in a `relu` or a router, changes the gradient but loses no digits.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact, is_key
from jaxops._src.debugging.interpreter import EagerInterpreter
from jaxops._src.debugging.places import Place
from jaxops._src.jaxprs import one_device
from jaxops._src.jaxprs.precision import evaluate_in_float64, upcast
from jaxops._src.jaxprs.primitives import LINEAR, ZERO_DERIVATIVE
from jaxops._src.jaxprs.rewriting import array_type

#: An entry that is off by a larger share is lost. That is eight roundings of bfloat16.
_LOST = 1 / 32
#: These primitives decide as a comparison does, although they give floats.
_DECIDING = ZERO_DERIVATIVE - {"stop_gradient"} | {"random_gamma"}

_OnList = Callable[[list[Any]], list[Any]]


@dataclass(eq=False)
class Twin:
    """One array of the jaxpr, in two precisions."""

    array: Any
    """Its value in float64."""
    kept: Any
    """Its value in the user's dtype, upcast, and with the lost entries set right."""
    epsilon: float = 0.0
    """That of the dtype to which an equation rounded it."""
    coarsest: float = 0.0
    """That of the coarsest dtype from which it was computed."""
    has_squares: bool = False
    """Whether it is a square, or a sum with squares in it."""


class Operation(NamedTuple):
    """An equation that was run, or a loop's handling of arrays."""

    place: Place
    operands: Sequence[Twin]
    results: Sequence[Twin]
    in_float64: _OnList


class Loss(NamedTuple):
    """The entries of one result that an equation gets wrong from good operands."""

    operation: Operation
    position: int
    """Which of its results that is."""
    errors: Any
    """The error of each lost entry, and 0 elsewhere."""

    @property
    def result(self) -> Twin:
        """The array whose entries are lost."""
        return self.operation.results[self.position]


def is_off(x: Any, true: Any) -> Any:
    """Which entries of `x` are lost."""
    return np.isfinite(true) & ~(np.abs(x - true) <= _LOST * np.abs(true))


def epsilon_of(aval: Any) -> float:
    """The spacing of a type's numbers at 1, or 0 if it is no float."""
    return float(jnp.finfo(aval.dtype).eps) if is_inexact(aval) else 0.0


def rounding(x: Any, epsilon: float, rng: np.random.Generator) -> Any:
    """Random errors, as large as those of rounding `x`."""
    return np.where(np.isfinite(x), x, 0) * epsilon * rng.uniform(-0.5, 0.5, np.shape(x))


def precisely(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The results of an equation in float64, except that a gamma draw stays the same sample."""
    if eqn.primitive.name != "random_gamma":
        return evaluate_in_float64(eqn, operands, precisely)
    key, shape = operands
    shape = jnp.asarray(shape, array_type(eqn.invars[1]).dtype)
    return list(map(upcast, one_device.step(eqn, [key, shape])))


def as_stored(eqn: JaxprEqn, operands: Sequence[Twin]) -> list[Any]:
    """The operands in the dtypes of the equation, which may be unable to hold them."""

    def stored(x: Any, aval: ShapedArray) -> Any:
        if not is_inexact(aval):
            return x
        # XLA takes the subnormal numbers of float32 and wider as 0, and NumPy does not.
        tiny = min(float(jnp.finfo(aval.dtype).tiny), float(np.finfo(np.float32).tiny))
        return np.where(np.abs(x) < tiny, 0 * x, x).astype(aval.dtype)

    return [stored(x.kept, array_type(v)) for x, v in zip(operands, eqn.invars, strict=True)]


def _has_squares(eqn: JaxprEqn, operands: Sequence[Twin]) -> bool:
    name = eqn.primitive.name
    if name in LINEAR:
        return any(x.has_squares for x in operands)
    if name == "integer_pow":
        return bool(eqn.params["y"] == 2)
    return name == "square" or (name == "mul" and operands[0] is operands[1])


class Roundoff(EagerInterpreter[Twin]):
    """Records one run, under `cpu_with_float64`."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.losses: list[Loss] = []

    def constant(self, x: Any, place: Place) -> Twin:
        """A constant or an input is exact."""
        exact = upcast(x)
        return Twin(exact, exact, coarsest=epsilon_of(jax.typeof(x)))

    def primitive(self, eqn: JaxprEqn, inputs: list[Twin], place: Place) -> list[Twin]:
        """Runs an equation in both precisions, and records what it loses."""
        name = eqn.primitive.name

        def in_float64(xs: list[Any]) -> list[Any]:
            return list(map(one_device.on_host, precisely(eqn, xs)))

        results = [Twin(y, y) for y in in_float64([x.array for x in inputs])]
        floats = [i for i, v in enumerate(eqn.outvars) if is_inexact(v.aval)]
        if not floats or name in _DECIDING:
            return results
        self.operations.append(operation := Operation(place, inputs, results, in_float64))
        stored = as_stored(eqn, inputs)
        own = list(map(upcast, one_device.step(eqn, stored)))

        # An operand beyond the range of its dtype was lost earlier, and must not count again.
        inherited = dict.fromkeys(floats, np.False_)
        pairs = zip(stored, inputs, eqn.invars, strict=True)
        if any(is_inexact(v.aval) and is_off(upcast(a), x.kept).any() for a, x, v in pairs):
            a, b = in_float64(stored), in_float64([x.kept for x in inputs])
            inherited = {i: is_off(a[i], b[i]) for i in floats}

        for i in floats:
            y = results[i]
            off = is_off(own[i], y.array)
            y.kept = np.where(off | ~np.isfinite(y.array), y.array, own[i])
            y.epsilon = epsilon_of(eqn.outvars[i].aval)
            y.coarsest = max([y.epsilon, *(x.coarsest for x in inputs)])
            y.has_squares = _has_squares(eqn, inputs)
            if (lost := off & ~inherited[i]).any():
                self.losses.append(Loss(operation, i, np.where(lost, own[i] - y.array, 0)))
        return results

    def _moved(self, fun: _OnList, inputs: Sequence[Twin], place: Place) -> list[Twin]:
        """The results of a function that only moves entries, and so loses nothing."""
        pairs = zip(fun([x.array for x in inputs]), fun([x.kept for x in inputs]), strict=True)
        coarsest = max(x.coarsest for x in inputs)
        results = [Twin(array, kept, coarsest=coarsest) for array, kept in pairs]
        self.operations.append(Operation(place, inputs, results, fun))
        return results

    def rows(self, x: Twin, place: Place) -> Callable[[int], Twin]:
        """One operation unstacks all the rows."""
        return self._moved(lambda xs: list(xs[0]), [x], place).__getitem__

    def stack(self, rows: Sequence[Twin], aval: ShapedArray, place: Place) -> Twin:
        """One operation stacks all the rows."""
        if not rows:
            return self.constant(jnp.zeros(aval.shape, aval.dtype), place)
        stack: Any = jnp.stack if is_key(rows[0].array) else np.stack
        return self._moved(lambda xs: [stack(xs)], rows, place)[0]

    def select(self, going: Twin, new: Twin, old: Twin, place: Place) -> Twin:
        """Batch elements that have stopped keep the old carry."""
        if np.all(going.array):
            return new
        flags = jnp.expand_dims(going.array, range(jnp.ndim(going.array), jnp.ndim(new.array)))
        choose = partial(jnp.where, flags)
        return self._moved(lambda xs: [one_device.on_host(choose(*xs))], [new, old], place)[0]

    def computed_from(self, sources: Iterable[Twin]) -> set[Twin]:
        """These arrays, and all that depend on them."""
        reached = set(sources)
        for operation in self.operations:
            if not reached.isdisjoint(operation.operands):
                reached.update(operation.results)
        return reached

    def _with_errors(self, errors: dict[Twin, Any], outputs: Sequence[Twin]) -> list[Any]:
        """The outputs in float64, if these errors are added to some arrays on the way."""
        changed: dict[Twin, Any] = {}
        for _, operands, results, in_float64 in self.operations:
            if any(x in changed for x in operands):
                found = in_float64([changed.get(x, x.array) for x in operands])
                changed |= {y: new for y, new in zip(results, found, strict=True) if y.coarsest}
            changed |= {y: changed.get(y, y.array) + errors[y] for y in results if y in errors}
        return [changed.get(y, y.array) for y in outputs]

    def with_losses(self, count: int, outputs: Sequence[Twin]) -> list[Any]:
        """The outputs, if only the first so many losses happen."""
        return self._with_errors({x.result: x.errors for x in self.losses[:count]}, outputs)

    def with_noise(
        self, noisy: set[Twin], outputs: Sequence[Twin], rng: np.random.Generator
    ) -> list[Any]:
        """The outputs, if only these arrays are rounded, at random and without a limit of range."""
        results = (y for x in self.operations for y in x.results if y in noisy and y.epsilon)
        return self._with_errors({y: rounding(y.array, y.epsilon, rng) for y in results}, outputs)
