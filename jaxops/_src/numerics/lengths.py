"""Euclidean lengths and directions whose squares neither overflow nor underflow."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import DType
from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import finite, safe_div, safe_sqrt
from jaxops._src.numerics.slices import Lazy, Operand


def power_of_two(exponent: Array, dtype: DType) -> Array:
    """`2**exponent`, for a normal result. `jnp.ldexp` fails under `vmap` on an explicit mesh."""
    limits = jnp.finfo(dtype)
    biased = (exponent + limits.maxexp - 1).astype(f"int{limits.bits}")
    return lax.bitcast_convert_type(biased << limits.nmant, dtype)


class Length(NamedTuple):
    """The length of each vector, stored as `scaled / factor` so that it is always finite."""

    factor: Array
    """A power of two; 1 unless the plain sum of squares is out of range."""
    scaled: Array
    """The length of the vector times `factor`."""

    @property
    def value(self) -> Array:
        """The length itself."""
        return self.scaled / self.factor

    def divide(self, x: Array) -> Array:
        """`x` over the length, or 0 for a zero vector."""
        return x * self.factor * safe_div(1.0, self.scaled)

    def divide_cotangent(self, g: Array) -> Array:
        """The same, where a zero in `g` stays zero even if the length is NaN."""
        return chain(g * self.factor, safe_div(1.0, self.scaled))

    def scale(self, x: Array) -> Array:
        """The vector whose length is `scaled`, if that was measured with `saturate`."""
        return finite(x) * self.factor

    def direction(self, x: Array) -> Array:
        """The unit vector along it."""
        return self.divide(finite(x))


def measure(
    total: Callable[[Callable[[Operand], Lazy]], Array], *, saturate: bool = False
) -> Length:
    """Measures vectors, at another scale if their squares are out of range.

    Accelerators sum at all three scales in one pass. The CPU takes a second pass if it must.

    Args:
        total: Applies the function that it is given to the vectors, and sums each result.
        saturate: Read ±inf as the largest number, which gives a direction its limit.
    """
    plain = total(lambda x: Lazy(jnp.square, x))
    exponent = jnp.finfo(plain.dtype).maxexp
    step = 2.0 ** (exponent * 5 // 8)
    factor = jnp.where(plain < 2.0 ** (-exponent // 2), step, jnp.ones_like(plain))
    factor = jnp.where(jnp.isinf(plain), 1 / step, factor)

    def scaled_square(x: Array, factor: Array) -> Array:
        # Without the outer clamp, XLA would square a constant factor by itself, to inf.
        return jnp.square(finite((finite(x) if saturate else x) * factor))

    def at(factor: Array) -> Array:
        return total(lambda x: Lazy(scaled_square, x, factor))

    def second_pass() -> Array:
        return jnp.where(factor == 1, plain, at(factor))

    def one_pass() -> Array:
        up, down = (at(jnp.array(scale, plain.dtype)) for scale in (step, 1 / step))
        return jnp.where(factor == 1, plain, jnp.where(factor > 1, up, down))

    squares = platform.shortcut((factor == 1).all(), plain, second_pass, one_pass)
    return Length(factor, safe_sqrt(squares))
