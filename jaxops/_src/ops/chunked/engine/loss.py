"""What a chunked loss supplies, and what it is given.

Whatever it finds for each token is a matrix with a row for each, and mostly with one column.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxops._src.ops.chunked.engine.operands import Operands, Params, widened
from jaxops._src.ops.chunked.engine.tile import Slopes, Tile

T = TypeVar("T")
Summary = TypeVar("Summary")


class Results(NamedTuple):
    """The results of each token that have a gradient, or their cotangents."""

    losses: Array
    others: tuple[Array | None, ...] = ()
    """As cotangents, those of unused results are `None`."""


#: The cotangents of a tile's logits, of the params, and of its rows of `per_token` or `None`.
TileCotangents = tuple[Array | Slopes, Params, Any]


class Tiles(Protocol):
    """The tiles that together hold all classes of some tokens."""

    def __call__(self, summarize: Callable[[Tile], T], merge: Callable[[T, T], T]) -> T:
        """One pass: sums up each tile, and merges what they give."""


class Chunks(Protocol):
    """The tiles that together hold all tokens. Each has all the classes of this device."""

    def __call__(self, fun: Callable[[Tile], T], redo: tuple[T, Array] | None = None) -> T:
        """The results for each token. To `redo` some, pass earlier results and a flag for each."""


class Devices(Protocol):
    """The devices that share the classes."""

    def merge(self, part: T, merge: Callable[[T, T], T]) -> T:
        """Merges what each of them has found."""


def one_tile(tile: Tile, devices: Devices) -> Tiles:
    """The tiles of some tokens, given one that has all the classes of this device."""
    return lambda summarize, merge: devices.merge(summarize(tile), merge)


@dataclass(frozen=True, kw_only=True)
class ChunkLoss(ABC, Generic[Params, Summary]):
    """A function of each token's logits. Most need only the three abstract methods."""

    needs_all: Literal["classes", "tokens", None] = None
    """What a tile must hold all of. Only a user's function needs all classes."""
    passes: int = 1
    """How often `summarize` reads the tiles."""
    summaries: int = 1
    """How many it makes of a tile at once. Each takes arrays of the tile's size."""
    keeps_slopes: bool = False
    """Whether its `slopes` are worth keeping for the backward pass."""
    scales_rows: bool = False
    """Whether `both_passes` gives `Slopes`, whose rounding does not depend on the cotangent."""
    communicates: bool = False
    """Whether it has collectives, so that no device may skip a tile."""
    closure_axes: frozenset[Hashable] = frozenset()
    """The explicit axes of a mesh that split what it closes over, and so cannot split tokens."""

    @abstractmethod
    def summarize(self, tiles: Tiles, params: Params) -> Summary:
        """A few numbers for each token, from which its results follow."""

    @abstractmethod
    def value(self, summary: Summary, labels: Array, params: Params) -> tuple[Results, object]:
        """The results of each token, and a tree of those without a gradient."""

    @abstractmethod
    def backward(
        self, g: Results, summary: Summary, tile: Tile, params: Params
    ) -> TileCotangents[Params]:
        """What the cotangents of the results mean for one tile."""

    def label_slope(self, params: Params) -> Array | float:
        """The size of the slope by a label's logit when the label is very unlikely."""
        return 1.0

    def traced(
        self, heights: Collection[int], operands: Operands[Params], template: Array
    ) -> tuple[Self, Params]:
        """The loss for tiles of so many tokens that vary as the template does, and its params."""
        return self, operands.params

    def specialized(self, learned: Operands[Any], narrow: bool) -> Self:
        """The loss for these gradients, and for products that may take a bfloat16 cotangent."""
        return self

    # The rest serves the forms that prepare the gradients in the forward pass.

    def both_passes(
        self, g: Array, tile: Tile, devices: Devices, params: Params
    ) -> tuple[Summary, TileCotangents[Params]]:
        """`summarize`, and `backward` for a cotangent of the losses that is known beforehand."""
        summary = self.summarize(one_tile(tile, devices), params)
        return summary, self.backward(Results(g), summary, tile, params)

    def completed(
        self, gradients: Operands[Params], g: Array, summary: Summary, operands: Operands[Params]
    ) -> Operands[Params]:
        """The gradients of all tiles, with whatever `both_passes` has left out of them."""
        return gradients

    def slopes(self, chunks: Chunks, devices: Devices, params: Params) -> tuple[Summary, Slopes]:
        """The summary of each token, and the slopes of its loss by all its logits."""

        def of_tile(tile: Tile) -> tuple[Summary, Slopes]:
            ones = jnp.ones_like(tile.products[:, :1])
            summary, (slopes, _, _) = self.both_passes(ones, tile, devices, params)
            assert isinstance(slopes, Array)
            return summary, Slopes.of(widened(slopes, tile.products.shape[1]))

        return chunks(of_tile)
