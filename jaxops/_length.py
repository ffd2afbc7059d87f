"""Euclidean lengths and directions whose squares neither overflow nor underflow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._arrays import ratio, root
from jaxops._fusion import seal

Stretch = Callable[[Array], Array]


class Length(NamedTuple):
    """The length of each vector, kept as `scaled / factor` so that it is always finite."""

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
        return x * self.factor * ratio(1.0, self.scaled)


def finite(x: Array) -> Array:
    """`x` with ±inf read as the largest number, which gives a direction its limit."""
    largest = jnp.finfo(x.dtype).max
    return jnp.clip(x, -largest, largest)


def measure(sum_of_squares: Callable[[Stretch], Array], *, saturate: bool = False) -> Length:
    """Measures vectors in one pass, and in a second (on CPU, only) if one needs rescaling.

    Args:
        sum_of_squares: Applies the function that it is given to the entries, and sums their
            squares for each vector.
        saturate: Measure `finite(x)`, for ops that need only the direction.
    """
    plain = sum_of_squares(lambda x: x)
    exponent = jnp.finfo(plain.dtype).maxexp
    step = 2.0 ** (exponent * 5 // 8)
    factor = jnp.where(plain < 2.0 ** (-exponent // 2), step, jnp.ones_like(plain))
    factor = jnp.where(jnp.isinf(plain), 1 / step, factor)

    def rescaled() -> Array:
        # Sealed, or XLA would square a constant factor by itself, to inf.
        again = sum_of_squares(lambda x: seal((finite(x) if saturate else x) * factor))
        return jnp.where(factor == 1, plain, again)

    if jax.default_backend() != "cpu":  # on a GPU, a branch waits for the host
        return Length(factor, root(rescaled()))
    return Length(factor, root(lax.cond((factor == 1).all(), lambda: plain, rescaled)))
