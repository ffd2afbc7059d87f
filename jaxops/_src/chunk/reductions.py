"""Sums and maxima over the rows. A loop reduces each chunk, and carries the result to the next."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_float, wide_type, widen, widen_if_float
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.core.sharding import vary, varying
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, traced
from jaxops._src.rows.graph import Equation
from jaxops._src.rows.primitives import bind
from jaxops._src.rows.program import Part
from jaxops._src.rows.views import View

_EXTREMES: dict[str, Callable[..., Array]] = {
    "reduce_and": jnp.min,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.max,
}


def _worst(dtype: Any, *, is_maximum: bool) -> Any:
    if dtype == jnp.bool_:
        return not is_maximum
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if is_maximum else jnp.iinfo(dtype).max
    return -jnp.inf if is_maximum else jnp.inf


def _ties(x: Array, best: Array, axes: Sequence[int]) -> Array:
    return (x == jnp.expand_dims(best, axes)).sum(axes, jnp.float32)


def _best_of_groups(
    name: str, groups: Array, ties: Array, axes: Sequence[int]
) -> tuple[Array, Array]:
    """The maximum or minimum, and how many entries have it, from those of groups of the entries.

    Entries that tie share the derivative equally, in whichever groups they lie.
    """
    best = lax.stop_gradient(_EXTREMES[name](groups, axes))
    ties = jnp.where(groups == jnp.expand_dims(best, axes), ties, 0)
    if is_float(groups):
        weights = ties.astype(wide_type(groups))
        best = with_derivatives_of((weights * widen(groups)).sum(axes) / weights.sum(axes), best)
    return best, ties.sum(axes)


def last_axis_first(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Splits a reduction over several axes in two, so that the first leaves axes for chunks."""
    name = eqn.primitive.name
    if name not in (*_EXTREMES, "reduce_sum") or len(eqn.params["axes"]) < 2:
        return None
    reduce, (*others, last) = getattr(lax, name), sorted(eqn.params["axes"])

    def in_two(x: Array) -> Array:
        rows = reduce(x, [last])
        if name == "reduce_sum" or not is_float(x):
            return reduce(rows, others)
        return _best_of_groups(name, rows, _ties(x, rows, [last]), others)[0]

    return traced(in_two, [eqn.invars[0].aval])


class CarriedReduction(NamedTuple):
    """An equation that reduces the rows of its operands."""

    equation: Equation
    parts: list[Part]
    """Those of the operands that have rows, each along one axis."""

    @classmethod
    def all_of(cls, equation: Equation) -> Iterator["CarriedReduction"]:
        """One for each axis that an equation reduces, if a loop can carry that."""
        name, params, operands = equation.name, equation.eqn.params, equation.operands
        choices: Any = []
        if name in ("reduce_max", "reduce_min", "reduce_sum") or (
            name in _EXTREMES and operands[0].aval.dtype == bool
        ):
            choices = [[axis] for axis in params["axes"]]
        elif name == "dot_general":
            choices = zip(*params["dimension_numbers"][0], strict=True)
        elif name == "scatter-add":
            numbers, operands = params["dimension_numbers"], operands[1:]
            places = (
                i for i in range(len(operands[1].shape)) if i not in numbers.update_window_dims
            )
            choices = (
                x for x in enumerate(places) if x[0] not in numbers.scatter_indices_batching_dims
            )
        for axes in choices:
            if operands[0].shape[axes[0]] != 1:
                pairs = zip(operands, axes, strict=True)
                yield cls(equation, [Part(x, View.along([axis], x.shape)) for x, axis in pairs])

    @property
    def base(self) -> list[Part]:
        """The array that a scatter adds to."""
        return [Part(self.equation.operands[0], None)] * (self.equation.name == "scatter-add")

    def start(self) -> Any:
        """What is carried into the first chunk. Sums are carried in float32 at least."""
        aval = self.equation.results[0].aval
        zeros = vary(jnp.zeros(aval.shape, aval.dtype), varying(aval))
        if self.equation.name not in _EXTREMES:
            return widen_if_float(zeros)
        worst = _worst(aval.dtype, is_maximum=_EXTREMES[self.equation.name] is jnp.max)
        return jnp.full_like(zeros, worst), zeros.astype(jnp.float32)  # and the number of its ties

    def add(self, carry: Any, chunks: Sequence[Array]) -> Any:
        """Takes in a chunk of the rows of each part."""
        name, params = self.equation.name, self.equation.eqn.params
        axes = (x.view.digits[0].axis for x in self.parts if x.view)
        xs = [jnp.moveaxis(x.squeeze(i + 1), 0, i) for x, i in zip(chunks, axes, strict=True)]
        if name == "scatter-add":
            numbers, mode = params["dimension_numbers"], params["mode"]
            return lax.scatter_add(carry, xs[0], widen_if_float(xs[1]), numbers, mode=mode)
        if name == "dot_general":
            return carry + bind(self.equation, xs, preferred_element_type=carry.dtype)[0]
        if name == "reduce_sum":
            return carry + lax.reduce_sum(widen_if_float(xs[0]), params["axes"])
        best = _EXTREMES[name](xs[0], params["axes"])
        ties = jnp.stack([carry[1], _ties(xs[0], best, params["axes"])])
        return _best_of_groups(name, jnp.stack([carry[0], best]), ties, [0])

    def finish(self, carries: Any, base: Sequence[Array]) -> Array:
        """The result, from what each device has carried."""
        if self.equation.name in _EXTREMES:
            return _best_of_groups(self.equation.name, carries[0], carries[1], [0])[0]
        total = sum(map(widen_if_float, base), carries.sum(0, carries.dtype))
        return total.astype(self.equation.results[0].aval.dtype)
