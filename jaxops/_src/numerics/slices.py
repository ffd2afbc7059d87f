"""Passes over the slices of an array: the one place that upcasts, masks and rereads."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import Axes, masked, with_rank
from jaxops._src.core.dtypes import DType, wide_type
from jaxops._src.core.sharding import AxisName, max_across, sum_across
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div

#: `Lazy(fun, *args)` is a formula that each pass evaluates anew, so that it is never stored.
#: Its arguments are arrays, other formulas, or named tuples of statistics.
Lazy = jax.tree_util.Partial
Operand = Array | Lazy


class Slices:
    """The parts of `x` that each get one statistic, which keeps their axes at length 1.

    Args:
        x: The data.
        axes: The axes along which a slice runs.
        where: The entries that count. The others read as 0.
        axis_name: A named axis over which the slices continue. Only `sum` stays on one device.
        dtype: The dtype to compute in, if it is not `wide_type(x)`.
    """

    def __init__(
        self,
        x: Array,
        axes: Axes,
        where: Array | None = None,
        *,
        axis_name: AxisName = None,
        dtype: DType | None = None,
    ) -> None:
        self.x, self.axes, self.where, self.axis_name = x, axes, where, axis_name
        self.dtype = wide_type(x) if dtype is None else dtype
        #: Whether a mean takes nothing from outside the slice.
        self.alone = axis_name is None

    def mask(self, x: Array) -> Array:
        """`x`, with 0 in the entries that do not count."""
        return masked(x, self.where)

    def _evaluate(self, operand: Any) -> Any:
        if isinstance(operand, Lazy):
            return operand.func(*map(self._evaluate, operand.args))
        if isinstance(operand, tuple | None):
            return operand
        return self.mask(with_rank(operand.astype(self.dtype), self.x.ndim))

    def read(self, *operands: Operand) -> list[Array]:
        """The operands as arrays, for a pass that computes a result for each entry."""
        return [self._evaluate(operand) for operand in platform.reread(operands, self.x)]

    def map(self, fun: Callable[..., Array], *operands: Operand) -> Array:
        """`fun` of the operands, entry by entry."""
        return self.mask(fun(*self.read(*operands)))

    def sum(self, *factors: Operand) -> Array:
        """The sum of the product of the factors."""
        product = functools.reduce(operator.mul, map(self._evaluate, platform.reread(factors)))
        return platform.seal(self.mask(product).sum(self.axes, keepdims=True))

    def mean(self, *factors: Operand) -> Array:
        """The mean of the product of the factors; 0 for an empty slice."""
        return self.average(self.sum(*factors))

    def pool(self, totals: Array) -> Array:
        """The sums of all that share a mean."""
        return sum_across(totals, self.axis_name)

    def average(self, total: Array) -> Array:
        """The mean that goes with a `sum`."""
        return self.pool(total) * safe_div(1.0, self.count)

    def max(self) -> Array:
        """The largest entry of the data, as a constant; -inf for an empty slice."""
        x = masked(
            platform.reread(lax.stop_gradient(self.x)).astype(self.dtype), self.where, -jnp.inf
        )
        return max_across(platform.largest(x, self.axes), self.axis_name)

    @property
    def count(self) -> Array:
        """The number of entries that count, as a float."""
        if self.where is None:
            size = math.prod(jnp.asarray(self.x.shape[i]).astype(self.dtype) for i in self.axes)
            return self.pool(jnp.full((1,) * self.x.ndim, size, self.dtype))
        selected = self.mask(jnp.ones_like(self.x, self.dtype))
        return self.pool(selected.sum(self.axes, keepdims=True))
