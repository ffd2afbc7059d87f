"""Runs a jaxpr near its inputs, to see whether a convention gives its limit there."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import NDArray

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.finding import rounded
from jaxops._src.debugging.interpreter import until_a_check_refuses
from jaxops._src.debugging.margins import LADDER, MULTIPLES, beyond
from jaxops._src.debugging.trails import BoolArray
from jaxops._src.jaxprs import one_device, precision
from jaxops._src.jaxprs.control_flow import equations

#: For some arrays, by their positions, a number for each entry.
Direction = dict[int, NDArray[Any]]


def direction(x: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """A random change of the size of each entry. A zero grows, since it often ends a domain."""
    size = np.where(np.isfinite(x), np.abs(x), 0)
    typical = size.sum() / np.count_nonzero(size) if size.any() else 1.0
    phases = np.exp(2j * np.pi * rng.random(x.shape)) if np.iscomplexobj(x) else 1
    signs = np.where(x == 0, typical, size * rng.choice([-1, 1], x.shape))
    return np.asarray(signs * phases * rng.uniform(0.5, 1.5, x.shape))


def outward(call: TracedCall, positions: Sequence[int], rng: np.random.Generator) -> Direction:
    """A random change away from 0, for passing a threshold: of each entry's size, or of 1.

    A loop may never end outside its domain, so then no entry is moved far enough to pass 0.
    """
    loops, found = any(x.primitive.name == "while" for x in equations(call.jaxpr)), {}
    for i in positions:
        x = precision.upcast(call.arrays[i])
        size = np.where(x == 0, 1, np.abs(x)) if loops else np.maximum(np.abs(x), 1)
        size = np.where(np.isfinite(x), size, 0) * rng.uniform(0.5, 1.5, x.shape)
        found[i] = np.asarray(np.where(x.real < 0, -size, size))
    return found


def _differentiated(call: TracedCall) -> list[int]:
    """Guesses the differentiated inputs: those of the first argument, or with an output's shape."""
    left, found = Counter(aval.shape for aval in call.jaxpr.out_avals), []
    for i, aval in enumerate(call.jaxpr.in_avals):
        if is_inexact(aval) and (i < call.first or left[aval.shape] > 0):
            left[aval.shape] -= 1
            found.append(i)
    return found


def _by_convention(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """As in `l2_norm`, `normalize` and `log`: a pole or a quotient at 0 gives 0, as does 0·inf."""
    results = precision.evaluate_in_float64(eqn, operands, _by_convention)
    if eqn.primitive.name not in ("div", "integer_pow", "mul", "pow", "rsqrt"):
        return results
    at_zero = (operands[0] == 0) | (operands[-1] == 0)
    return [jnp.where(at_zero & ~jnp.isfinite(y), 0, y) if is_inexact(y) else y for y in results]


class Missed(NamedTuple):
    """A limit that a cure misses."""

    output: int
    entry: list[int]
    limit: complex
    cured: complex
    by_a_threshold: bool


def _missed(output: int, entries: BoolArray, k: int, *numbers: Any, by_a_threshold: bool) -> Missed:
    """For the `k`-th of the entries, from the cured number, the limit and its error."""
    cured, limit, error = numbers
    parts = [rounded(float(f(cured)), float(f(limit)), float(error)) for f in (np.real, np.imag)]
    cured, limit = (complex(a, b) if b else a for a, b in zip(*parts, strict=True))
    return Missed(output, np.argwhere(entries)[k].tolist(), limit, cured, by_a_threshold)


class Surroundings:
    """The outputs of a jaxpr under those conventions, at its inputs and in the limit.

    Args:
        call: The jaxpr and its inputs.
        spoiled: For some outputs, the entries to look at.
        has_an_edge: Whether a side on which the outputs stay as they are lies outside the domain,
            as with `where(w > 0, log(w), -inf)`. Otherwise that makes a kink.
        has_a_threshold: Whether to look farther away too, which takes many runs.
    """

    def __init__(
        self,
        call: TracedCall,
        spoiled: dict[int, BoolArray],
        *,
        has_an_edge: bool,
        has_a_threshold: bool,
    ) -> None:
        self._run = precision.compiled_in_float64(call.jaxpr, _by_convention)
        self._spoiled = spoiled
        self._has_an_edge, self._has_a_threshold = has_an_edge, has_a_threshold
        rng, differentiated = np.random.default_rng(0), _differentiated(call)
        with one_device.cpu_with_float64():
            self._arrays = list(map(precision.upcast, call.arrays))
            u, v = ({i: direction(self._arrays[i], rng) for i in differentiated} for _ in range(2))
            self._outward = outward(call, differentiated, rng) if has_a_threshold else {}
        self.by_convention = self._at(0, u)
        self._rings = [
            [self._at(*point) for point in ((h / 16, u), (h, u), (h, v), (-h, u))]
            for h in (1e-4, 1e-7)
        ]
        self._far: dict[float, Direction] = {}

    def _at(self, step: float, along: Direction) -> Direction:
        """The spoiled entries of the outputs, one step along a direction from the inputs."""
        arrays = [x + step * along[i] if i in along else x for i, x in enumerate(self._arrays)]
        with one_device.cpu_with_float64():
            outputs = self._run(arrays)
        return {i: np.asarray(outputs[i])[entries] for i, entries in self._spoiled.items()}

    def _far_away(self, step: float, output: int) -> NDArray[Any]:
        if step not in self._far:
            self._far[step] = self._at(step, self._outward)
        return self._far[step][output]

    def _limit(self, output: int, cured: NDArray[Any]) -> Missed | None:
        """A limit that `cured` misses. A pole has none, nor has a kink, where directions differ."""
        for ring in self._rings:
            near, far, other, opposite = (ys[output] for ys in ring)
            is_flat = self._has_an_edge & (opposite == self.by_convention[output])
            opposite = np.where(np.isnan(opposite) | is_flat, near, opposite)  # outside the domain
            spread = np.abs(np.array([far, other, opposite]) - near).max(0)
            exists = (np.maximum(spread, 1e-37) < 0.02 * np.abs(near)) & np.isfinite(cured)
            misses = np.where(exists, np.abs(cured - near), 0)
            if misses.max(initial=0) > 0.05 * np.abs(near[exists]).max(initial=0):
                k = int(misses.argmax())
                numbers = cured[k], near[k] - (far[k] - near[k]) / 15, spread[k] / 100
                return _missed(output, self._spoiled[output], k, *numbers, by_a_threshold=False)
        return None

    def _beyond(self, output: int, cured: NDArray[Any]) -> Missed | None:
        """The other side of a threshold must have the same limit, or stay in the fallback."""
        inside = self.by_convention[output]
        for step in LADDER:
            near = self._far_away(step, output)
            if not (np.abs(near - cured) > 0.01 * np.abs(near)).any():
                continue
            if not (
                np.abs(self._far_away(2 * step, output) - near) < np.abs(near - cured) / 2
            ).any():
                continue
            up, down = ([self._far_away(s * k, output) for k in MULTIPLES] for s in (step, -step))
            for sides, mask in (
                ([up, down], True),
                ([up], down[0] == inside),
                ([down], near == inside),
            ):
                found = beyond(cured, sides)
                if (differs := found.differs & mask).any():
                    k = int(np.where(differs, np.abs(found.limit - cured), 0).argmax())
                    numbers = cured[k], found.limit[k], found.error[k]
                    return _missed(output, self._spoiled[output], k, *numbers, by_a_threshold=True)
        return None

    def missed(self, cured: Direction) -> Missed | None:
        """A limit that these values of the spoiled entries miss."""
        looks = [self._limit, self._beyond] if self._has_a_threshold else [self._limit]
        with np.errstate(all="ignore"), until_a_check_refuses():
            found = (
                look(i, y.astype(np.result_type(self.by_convention[i])))
                for look in looks
                for i, y in cured.items()
            )
            return next(filter(None, found), None)
        return None
