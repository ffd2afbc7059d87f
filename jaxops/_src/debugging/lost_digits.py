"""Finds the equation at which the user's dtypes lose the digits of a gradient.

The compiled gradient is compared with the same jaxpr in float64. Only if an array of it is far off
are the losses of all equations recorded (`roundoff`). Bisection then finds the first loss with
which that array goes wrong, and `roundoff_causes` puts it into words.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging import blame
from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.entries import Entry, Numbers, narrowed
from jaxops._src.debugging.finding import Finding, rounded, written
from jaxops._src.debugging.interpreter import until_a_check_refuses
from jaxops._src.debugging.nearby import Direction, direction
from jaxops._src.debugging.places import Place, source_of
from jaxops._src.debugging.roundoff import Loss, Roundoff, as_stored, precisely, rounding
from jaxops._src.debugging.roundoff_causes import diagnose, explain
from jaxops._src.debugging.trails import Blame, Blamed
from jaxops._src.jaxprs import one_device
from jaxops._src.jaxprs.precision import compiled_in_float64, upcast
from jaxops._src.jaxprs.rewriting import (
    ClosedJaxpr,
    as_function,
    hoisted,
    merged,
    picked,
    traced,
)

#: An array of the gradient is far off if its error exceeds this share of its norm.
_FAR = 0.1
#: An error counts only if it is so many times larger than what a rounding explains.
_MARGIN = 4
#: One random rounding may happen to leave a scalar where it is.
_DRAWS = 4
_SINGLE = np.finfo(np.float32)


def _norm(x: Any) -> float:
    return float(np.nan_to_num(np.linalg.norm(np.ravel(x)), nan=np.inf, posinf=np.inf))


def _errors(x: Any, true: Any) -> Any:
    """The error of each entry. What is too small for float32 is as good as 0."""
    errors = np.nan_to_num(np.abs(x - true), nan=np.inf, posinf=np.inf)
    return np.where(np.isfinite(true) & (errors >= _SINGLE.tiny), errors, 0)


def _size(true: Any) -> float:
    return _norm(np.where(np.isfinite(true), true, 0))


def _is_far(x: Any, true: Any) -> bool:
    return _norm(_errors(x, true)) > _FAR * _size(true)


def _gradient_jaxpr(call: TracedCall, by: list[int], of: list[int]) -> ClosedJaxpr | None:
    """From inputs and cotangents to the gradient and the results, if there is a reverse mode."""

    def gradient(*xs: Any) -> list[Any]:
        args, cotangents = xs[: len(call.arrays)], list(xs[len(call.arrays) :])

        def results(*differentiated: Any) -> list[Any]:
            return picked(as_function(call.jaxpr)(*merged(args, by, differentiated)), of)

        ys, pull_back = jax.vjp(results, *picked(args, by))
        return [*pull_back(cotangents), *ys]

    try:
        return traced(gradient, [*call.jaxpr.in_avals, *picked(call.jaxpr.out_avals, of)])
    except (NotImplementedError, ValueError):  # as for a `while_loop` or a callback
        return None


class _Gradient:
    """The compiled gradient of a weighted sum of the results, in both precisions."""

    def __init__(self, call: TracedCall, closed: ClosedJaxpr, by: list[int]) -> None:
        self.call, self.by, self.x64 = call, by, jax.config.jax_enable_x64
        self.jaxpr, consts = hoisted(closed, *closed.in_avals)
        self.arrays = list(map(one_device.on_host, [*consts, *call.arrays]))
        self._differentiated = [len(consts) + i for i in by]
        self._in_own = jax.jit(functools.partial(one_device.results, self.jaxpr))
        self._in_float64 = compiled_in_float64(self.jaxpr, precisely)

    def _by_position(self, outputs: Sequence[Any]) -> Direction:
        return dict(zip(self.by, map(upcast, outputs), strict=False))

    def own(self, weights: Direction) -> Direction:
        """The gradient in the user's dtypes."""
        with jax.enable_x64(self.x64):
            outputs = self._in_own([*self.arrays, *weights.values()])
        return self._by_position(outputs)

    def true(self, weights: Direction, arrays: Sequence[Any] = ()) -> Direction:
        """The gradient in float64."""
        inputs = [*(arrays or self.arrays), *weights.values()]
        return self._by_position(self._in_float64(list(map(upcast, inputs))))

    def spreads(self, weights: Direction, true: Direction, epsilon: float) -> dict[int, float]:
        """How far each array of the gradient moves in float64, if the inputs are rounded anew."""
        rng = np.random.default_rng(0)

        def moved(i: int, x: Any) -> Any:
            if not is_inexact(jax.typeof(x)):
                return x
            x = upcast(x)
            if i not in self._differentiated and np.array_equal(x, np.round(x)):
                return x  # a mask, labels or positions, which are exact
            return x + rounding(x, epsilon, rng)

        draws = [
            self.true(weights, [moved(i, x) for i, x in enumerate(self.arrays)])
            for _ in range(_DRAWS)
        ]
        return {i: max(_size(draw[i] - true[i]) for draw in draws) for i in true}


def _numbers(gradient: _Gradient, weights: Direction, i: int) -> Numbers:
    """A derivative by an entry of input `i` that is far off, if one entry of a result shows it."""
    call, zeros = gradient.call, {k: np.zeros_like(w) for k, w in weights.items()}

    def both(part: Direction) -> tuple[Any, Any]:
        return gradient.own(zeros | part)[i], gradient.true(zeros | part)[i]

    own, true = both(weights)
    by = Entry(i, int(_errors(own, true).argmax()))

    def gap(part: Direction) -> float:
        x, y = (each.flat[by.position] for each in both(part))
        return float(np.nan_to_num((x - y).real, nan=1e300, posinf=1e300, neginf=-1e300))

    of = narrowed(weights, gap)
    x, y = (each.flat[by.position] for each in both(of.alone(weights, 1)))
    if not _is_far(x, y):
        return Numbers(sentence=f"That spoils the gradient by `{call.names[i]}`.")
    unit = 1j if abs((x - y).imag) > abs((x - y).real) else 1
    x, y = rounded(float((x * unit).real), float((y * unit).real), 0)
    name = f"`{of.name(weights, call.results)}` by `{by.name({i: true}, call.names, unit)}`"
    gives = f"autodiff gives {written(x)} in your dtypes, and {written(y)} in float64"
    return Numbers(x, y, f"For the derivative of {name}, {gives}.")


def _report(call: TracedCall, loss: Loss, numbers: Numbers, backward: bool) -> Finding:
    place, found = loss.operation.place, diagnose(loss)
    name, source = place.eqn.primitive.name, source_of(place, call.caller)
    entry = np.zeros(np.shape(loss.errors), bool)
    entry[found.entry] = True
    operands = [Blamed(x, Blame()) for x in as_stored(place.eqn, loss.operation.operands)]
    event = blame.event(place, name, loss.result.array, entry, operands)
    cause, cure = explain(loss, found, source)
    where = source.filename, source.line, name, backward, source.iterations
    cause = f"{cause} {numbers.sentence}"
    return Finding(*where, event.operands, event.index, cause, cure, *numbers[:2])


class _Attribution:
    """What the losses and the roundings of a recorded run do to each array of the gradient."""

    def __init__(self, gradient: _Gradient, weights: Direction) -> None:
        self._by, self._run = gradient.by, Roundoff()
        arrays = [*gradient.arrays, *weights.values()]
        inputs = [self._run.constant(x, Place()) for x in arrays]
        outputs = self._run.run(gradient.jaxpr, inputs, Place())
        self._gradient, self._results = outputs[: len(self._by)], outputs[len(self._by) :]
        self._cotangents = self._run.computed_from(inputs[len(gradient.arrays) :])
        self._errors = functools.cache(self._errors_with_losses)

    def _norms(self, found: Sequence[Any]) -> dict[int, float]:
        triples = zip(self._by, found, self._gradient, strict=True)
        return {i: _norm(_errors(x, true.array)) for i, x, true in triples}

    def _errors_with_losses(self, count: int) -> dict[int, float]:
        return self._norms(self._run.with_losses(count, self._gradient))

    @functools.cached_property
    def spreads(self) -> dict[int, float]:
        """How far each array moves if the cotangents are rounded, as in any backward pass."""
        noisy = functools.partial(self._run.with_noise, self._cotangents, self._gradient)
        draws = [self._norms(noisy(np.random.default_rng(seed))) for seed in range(_DRAWS)]
        return {i: max(draw[i] for draw in draws) for i in self._by}

    def culprit(self, i: int, size: float) -> Loss | None:
        """The first loss with which half of the error is there, if the losses put it far off."""
        counts = range(len(self._run.losses) + 1)
        if (error := self._errors(counts[-1])[i]) <= _FAR * size:
            return None
        half = min(error, size) / 2
        return self._run.losses[bisect.bisect(counts, half, key=lambda n: self._errors(n)[i]) - 1]

    def is_backward(self, loss: Loss) -> bool:
        """Whether the loss spoils no value. What a checkpoint recomputes was a value before."""
        place = loss.operation.place
        if place.transposed:
            return place.backward
        return self._run.computed_from([loss.result]).isdisjoint(self._results)


def _search(gradient: _Gradient, weights: Direction) -> Finding | None:
    own, true = gradient.own(weights), gradient.true(weights)
    errors = {i: _norm(_errors(own[i], true[i])) for i in true if _is_far(own[i], true[i])}
    spreads = functools.cache(functools.partial(gradient.spreads, weights, true))

    def is_noise(i: int, spread: float) -> bool:
        """Whether roundings that no formula avoids explain the error, or drown the gradient.

        That is so at a minimum, and where terms cancel by design, as for a scale before a norm.
        """
        return errors[i] < np.inf and min(errors[i], _size(true[i])) <= _MARGIN * spread

    # This spares the search where a gradient is 0 for all inputs, as that of a key bias is.
    suspects = [i for i in errors if not is_noise(i, spreads(float(_SINGLE.eps))[i])]
    if not suspects:
        return None
    attribution = _Attribution(gradient, weights)
    suspects = [i for i in suspects if not is_noise(i, attribution.spreads[i])]
    for i in sorted(suspects, key=lambda i: (i >= gradient.call.first, -errors[i])):
        loss = attribution.culprit(i, _size(true[i]))
        if loss and not is_noise(i, spreads(loss.result.coarsest)[i]):
            numbers = _numbers(gradient, weights, i)
            return _report(gradient.call, loss, numbers, attribution.is_backward(loss))
    return None


def _weightings(types: dict[int, Any]) -> list[Direction]:
    """Cotangents for the first result alone, which auxiliary ones could drown, and then for all."""
    rng, every = np.random.default_rng(0), Direction()
    for i, aval in types.items():
        ones = np.ones(aval.shape)
        every[i] = (direction(ones, rng) if ones.size > 1 else ones).astype(aval.dtype)
    alone = {i: w if i == min(every) else np.zeros_like(w) for i, w in every.items()}
    return [alone, every] if len(every) > 1 else [every]


def search(call: TracedCall, first: list[int], others: list[int]) -> Finding | None:
    """Examines the gradient by all these inputs, or else by those of the first argument."""
    results = enumerate(call.jaxpr.out_avals[: call.returned])
    types = {i: aval for i, aval in results if is_inexact(aval) and aval.size}
    for by in filter(None, (first + others, first) if types else ()):
        if closed := _gradient_jaxpr(call, by, list(types)):
            search_with = functools.partial(_search, _Gradient(call, closed, by))
            with one_device.cpu_with_float64(), np.errstate(all="ignore"), until_a_check_refuses():
                return next(filter(None, map(search_with, _weightings(types))), None)
            break
    return None
