"""The interface between the engine and a fused loss.

Every result for the tokens is a matrix with one row for each token, and usually one column.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import padded_to_width
from jaxops._src.fused_losses.engine.operands import Operands, Params
from jaxops._src.fused_losses.engine.tile import ScaledDerivatives, Tile

T = TypeVar("T")
Summary = TypeVar("Summary")


class LossResults(NamedTuple):
    """The differentiable results of a loss, or their cotangents. A reduction sums `losses`."""

    losses: Array
    others: tuple[Array | None, ...] = ()
    """Further results for each token. The cotangent of an unused one is `None`."""


#: The cotangents of a tile's logits, of the params, and of its rows of `per_token` or `None`.
TileCotangents = tuple[Array | ScaledDerivatives, Params, tuple[Array, ...] | None]


class Tiles(Protocol):
    """The tiles that together hold all classes of some tokens."""

    def __call__(self, summarize: Callable[[Tile], T], merge: Callable[[T, T], T]) -> T:
        """Makes one pass over the tiles: summarizes each, and merges the summaries."""


class Chunks(Protocol):
    """The tiles that together hold all tokens. Each has all the classes of this device."""

    def __call__(self, fun: Callable[[Tile], T], redo: tuple[T, Array] | None = None) -> T:
        """Maps `fun` over the tiles. `redo=(results, flags)` reruns only those with a flag set."""


class Devices(Protocol):
    """The devices that share the classes."""

    def merge(self, part: T, merge: Callable[[T, T], T]) -> T:
        """Merges the summaries of all devices."""


def one_tile(tile: Tile, devices: Devices) -> Tiles:
    """The tiles of some tokens, given one that has all the classes of this device."""
    return lambda summarize, merge: devices.merge(summarize(tile), merge)


@dataclass(frozen=True, kw_only=True)
class ChunkLoss(ABC, Generic[Params, Summary]):
    """A function of each token's logits. Most need only the three abstract methods."""

    needs_all: Literal["classes", "tokens", None] = None
    """The axis that a tile must hold whole. Only a user's function needs all classes."""
    passes: int = 1
    """How often `summarize` reads the tiles."""
    summaries: int = 1
    """How many summaries it computes from a tile at once. Each takes arrays of the tile's size."""
    saves_derivatives: bool = False
    """Whether the plan may choose `SAVE_DERIVATIVES`, which saves the result of `derivatives`."""
    scales_rows: bool = False
    """Whether `both_passes` gives `ScaledDerivatives`, which round alike for any cotangent."""
    is_linear: bool = True
    """Whether `backward` is linear in the cotangents. A user's custom rule may not be."""
    batch_axes: tuple[tuple[Hashable, int], ...] = ()
    """The name and size of each `vmap` axis that its collectives name."""
    needs_true_cotangents: bool = False
    """Whether `backward` must not run before the cotangents are known, nor on scaled ones."""

    @abstractmethod
    def summarize(self, tiles: Tiles, params: Params) -> Summary:
        """A few numbers for each token, from which its results follow."""

    @abstractmethod
    def value(self, summary: Summary, labels: Array, params: Params) -> tuple[LossResults, object]:
        """The differentiable results of each token, and a pytree of auxiliary results."""

    @abstractmethod
    def backward(
        self, g: LossResults, summary: Summary, tile: Tile, params: Params
    ) -> TileCotangents[Params]:
        """Pulls the cotangents `g` of the results back to one tile."""

    def label_derivative(self, params: Params) -> Array | float:
        """The magnitude of the derivative by a label's logit when the label is very unlikely."""
        return 1.0

    def specialized(self, differentiated: Operands[Any], bfloat16_cotangent: bool) -> Self:
        """The loss, given what is differentiated and whether the products take bfloat16."""
        return self

    # The methods below serve the strategies that save gradients or derivatives.

    def both_passes(
        self, g: Array, tile: Tile, devices: Devices, params: Params
    ) -> tuple[Summary, TileCotangents[Params]]:
        """`summarize`, and `backward` for a cotangent of the losses that is known beforehand."""
        summary = self.summarize(one_tile(tile, devices), params)
        return summary, self.backward(LossResults(g), summary, tile, params)

    def completed(
        self, gradients: Operands[Params], g: Array, summary: Summary, operands: Operands[Params]
    ) -> Operands[Params]:
        """The gradients of all tiles, with any term added that `both_passes` has left out."""
        return gradients

    def derivatives(
        self, chunks: Chunks, devices: Devices, params: Params
    ) -> tuple[Summary, ScaledDerivatives]:
        """The summary of each token, and the derivatives of its loss by all its logits."""

        def of_tile(tile: Tile) -> tuple[Summary, ScaledDerivatives]:
            ones = jnp.ones_like(tile.products[:, :1])
            summary, (derivatives, _, _) = self.both_passes(ones, tile, devices, params)
            assert isinstance(derivatives, Array)
            return summary, ScaledDerivatives.of(
                padded_to_width(derivatives, tile.products.shape[1])
            )

        return chunks(of_tile)
