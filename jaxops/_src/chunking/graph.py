"""A jaxpr as one list of steps, with some of its calls opened."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import is_float, wide_type, widen
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.programs.control_flow import subprograms
from jaxops._src.programs.dependence import Path
from jaxops._src.programs.jaxprs import opened, rewrite, traced


@dataclass(eq=False)
class Value:
    """An input, a constant of the jaxpr, or a result of a step."""

    aval: Any
    step: "Step | None" = None
    known: Any = None
    """The array itself, for a constant of the jaxpr."""
    is_constant: bool = False
    """Whether it depends on nothing that is traced."""

    @classmethod
    def of(cls, array: Any) -> "Value":
        """A constant of the jaxpr, which an outer transform may trace."""
        return cls(jax.typeof(array), None, array, not isinstance(array, jax.core.Tracer))

    @property
    def shape(self) -> tuple[int, ...]:
        """A token for effects counts as a scalar."""
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    def read(self, arrays: Mapping["Value", Any]) -> Any:
        """Its array, given those of the inputs and of the results so far."""
        return arrays[self] if self.known is None else self.known


@dataclass(eq=False)
class Step:
    """One equation."""

    path: Path
    operands: list[Value]
    place: int
    results: list[Value] = field(default_factory=list)

    @property
    def eqn(self) -> Any:
        """The equation itself."""
        return self.path[-1]

    @property
    def name(self) -> str:
        """That of its primitive."""
        return self.eqn.primitive.name


_REDUCTIONS = ("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum")


def _last_axis_first(eqn: Any) -> Any:
    """The jaxpr of a reduction over several axes, as two reductions."""
    reduce, axes = getattr(lax, eqn.primitive.name), sorted(eqn.params["axes"])

    def in_two(x: Array) -> Array:
        rows = reduce(x, axes[-1:])
        if reduce not in (lax.reduce_max, lax.reduce_min) or not is_float(x):
            return reduce(rows, axes[:-1])
        # Entries that tie share the derivative equally, in whichever rows they lie.
        best = lax.stop_gradient(reduce(rows, axes[:-1]))
        ties = (x == jnp.expand_dims(rows, axes[-1])).sum(axes[-1], jnp.float32)
        ties = jnp.where(rows == jnp.expand_dims(best, axes[:-1]), ties, 0).astype(wide_type(x))
        return with_derivatives_of((ties * widen(rows)).sum(axes[:-1]) / ties.sum(axes[:-1]), best)

    return traced(in_two, [eqn.invars[0].aval])


class Graph:
    """The steps of a jaxpr.

    Args:
        closed: The jaxpr.
        opens: Whether a call is replaced by the steps of its jaxpr.
        is_large: Whether a reduction of an array of this type takes one axis after the other, so
            that the first leaves some axes that chunks can follow.
    """

    def __init__(
        self,
        closed: Any,
        opens: Callable[[Any], bool],
        is_large: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self.steps: list[Step] = []
        self.inputs = [Value(v.aval) for v in opened(closed)[0].invars]

        def read(closed: Any, inputs: Sequence[Value], outer: Path) -> list[Value]:
            def add(eqn: Any, operands: list[Value]) -> list[Value]:
                path, name = (*outer, eqn), eqn.primitive.name
                if opens(eqn):
                    return read(subprograms(eqn)[0].jaxpr, operands, path)
                if name in _REDUCTIONS and eqn.params["axes"][1:] and is_large(operands[0].aval):
                    return read(_last_axis_first(eqn), operands, path)
                step = Step(path, operands, len(self.steps))
                constant = all(x.is_constant for x in operands) and not eqn.effects
                step.results = [Value(v.aval, step, is_constant=constant) for v in eqn.outvars]
                self.steps.append(step)
                return step.results

            return rewrite(closed, add, inputs, Value.of)

        self.outputs = read(closed, self.inputs, ())
