"""Looks at a program near its inputs, to see whether a convention gives its limit there."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs import one_device, precision

#: For some arrays, by their places, a number for each entry.
Direction = dict[int, NDArray[Any]]


def direction(x: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """A random change of the size of each entry. A zero grows, since it often ends a domain."""
    size = np.where(np.isfinite(x), np.abs(x), 0)
    typical = size.sum() / np.count_nonzero(size) if size.any() else 1.0
    phases = np.exp(2j * np.pi * rng.random(x.shape)) if np.iscomplexobj(x) else 1
    signs = np.where(x == 0, typical, size * rng.choice([-1, 1], x.shape))
    return np.asarray(signs * phases * rng.uniform(0.5, 1.5, x.shape))


def _by_convention(eqn: Any, operands: list[Any]) -> list[Any]:
    """As in `l2_norm`, `normalize` and `log`: a slope or quotient at 0 is 0, and so is 0·inf."""
    results = precision.wide_step(eqn, operands, _by_convention)
    if eqn.primitive.name not in ("div", "integer_pow", "mul", "pow", "rsqrt"):
        return results
    at_zero = (operands[0] == 0) | (operands[-1] == 0)
    return [jnp.where(at_zero & ~jnp.isfinite(y), 0, y) if is_inexact(y) else y for y in results]


class Surroundings:
    """The outputs of a program under those conventions, at its inputs and in the limit."""

    def __init__(self, program: Any, arrays: Sequence[Any], moving: Sequence[int]) -> None:
        rng = np.random.default_rng(0)
        with one_device.cpu_with_float64():
            run = precision.compiled_in_float64(program, _by_convention)
            arrays = list(map(precision.wide, arrays))
            u, v = ({i: direction(np.asarray(arrays[i]), rng) for i in moving} for _ in range(2))

            def at(step: float, along: Direction) -> list[Any]:
                return run([x + step * along[i] if i in along else x for i, x in enumerate(arrays)])

            self.by_convention = at(0, u)
            self._rings = [[at(h / 16, u), at(h, u), at(h, v), at(-h, u)] for h in (1e-4, 1e-7)]

    def missed_limit(self, output: int, entries: Any, cured: Any) -> tuple[float, float] | None:
        """A limit among those entries that the cured output misses, and the cured number.

        There is none at a kink, where the limit depends on the direction, or at a pole.
        """
        cured = np.asarray(cured)[entries]
        for ring in self._rings:
            limit, *others, opposite = (np.asarray(ys[output])[entries] for ys in ring)
            opposite = np.where(np.isnan(opposite), limit, opposite)  # outside the domain
            with np.errstate(all="ignore"):
                spread = np.abs(np.array([*others, opposite]) - limit).max(0)
                exists = np.maximum(spread, 1e-37) < 0.02 * np.abs(limit)
                misses = np.where(exists & np.isfinite(cured), np.abs(cured - limit), 0)
            if misses.max(initial=0) > 0.05 * np.abs(limit[exists]).max(initial=0):
                return limit[misses.argmax()].item(), cured[misses.argmax()].item()
        return None
