"""What a chunked loss supplies, and what it is given.

Whatever it finds for each token is a matrix with a row for each, and mostly with one column.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from jax import Array

from jaxops._src.core.dtypes import DType, wide_type
from jaxops._src.ops.chunked.engine.tile import Tile

Params = TypeVar("Params")
Summary = TypeVar("Summary")
Part = TypeVar("Part")


class Head(NamedTuple):
    """The operands of `hidden @ kernel + bias`."""

    hidden: Array
    kernel: Array
    bias: Array | None = None


class Operands(NamedTuple, Generic[Params]):
    """All the arrays that a loss depends on, beside its labels and its mask."""

    head: Head
    params: Params
    """A tree of the loss's own arrays."""
    fixed: Head | None = None
    """A second head over the same tokens and classes, which gets no gradient."""
    per_token: tuple[Array, ...] = ()
    """Arrays with the axes of the tokens, and one more."""
    per_class: tuple[Array, ...] = ()
    """Vectors with an entry for each class, which get no gradient."""

    @property
    def width(self) -> int:
        """The number of columns that all kernels have."""
        kernel = self.head.kernel
        return min(kernel.shape[1], self.fixed.kernel.shape[1]) if self.fixed else kernel.shape[1]

    def map_heads(self, fun: Callable[[Head], Head]) -> "Operands[Params]":
        """The same, with `fun` of each head."""
        return self._replace(head=fun(self.head), fixed=self.fixed and fun(self.fixed))

    @property
    def dtype(self) -> DType:
        """The dtype of the logits, in which the products accumulate."""
        heads = [self.head] if self.fixed is None else [self.head, self.fixed]
        return wide_type(*(x for head in heads for x in (head.hidden, head.kernel)))


class Results(NamedTuple):
    """The results of each token that have a gradient, or their cotangents."""

    losses: Array
    others: tuple[Array | None, ...] = ()
    """As cotangents, those of unused results are `None`."""


class TileCotangents(NamedTuple, Generic[Params]):
    """What a loss gives back for one tile."""

    logits: Array
    params: Params
    """The tile's share of the sum over all tiles."""
    per_token: tuple[Array | None, ...] | None = None


class Traits(NamedTuple):
    """What the plan must know of a loss."""

    passes: int = 1
    """How often it reads the logits to sum them up."""
    reads_columns: bool = False
    """Whether a tile must hold all tokens."""
    exponential: bool = False
    """Whether it is an `ExponentialLoss`."""
    summaries: int = 1
    """How many it makes of a tile at once. Each takes arrays of the tile's size."""
    reads_rows: bool = False
    """Whether it is, or came from, a `RowLoss`. A tile must then hold all classes."""
    communicates: bool = False
    """Whether it has collectives, so that no device may skip a tile."""
    closure_axes: frozenset[Hashable] = frozenset()
    """The explicit axes of a mesh that split what it closes over, and so cannot split tokens."""


class Tiles(Protocol):
    """The tiles that together hold all classes of some tokens."""

    def __call__(
        self, summarize: Callable[[Tile], Part], merge: Callable[[Part, Part], Part]
    ) -> Part:
        """One pass: sums up each tile, and merges what they give."""


class ChunkLoss(Protocol[Params, Summary]):
    """A function of each token's logits. It is hashable."""

    @property
    def traits(self) -> Traits:
        """See `Traits`."""

    def summarize(self, tiles: Tiles, params: Params) -> Summary:
        """A few numbers for each token, from which its results follow."""

    def value(self, summary: Summary, labels: Array, params: Params) -> tuple[Results, object]:
        """The results of each token, and a tree of those without a gradient."""

    def backward(
        self, g: Results, summary: Summary, tile: Tile, params: Params
    ) -> TileCotangents[Params]:
        """What the cotangents of the results mean for one tile."""

    def label_slope(self, params: Params) -> Array | float:
        """The size of the slope by a label's logit when the label is very unlikely."""


@runtime_checkable
class RowLoss(Protocol):
    """A loss with a function of the user's, whose closure is alive only during the call."""

    @property
    def traits(self) -> Traits:
        """See `Traits`."""

    def checked(self, operands: Operands[Any], tokens: int, model: Array) -> "RowLoss":
        """The loss, once it is known to treat each of so many tokens by itself."""

    def trace(
        self, heights: Collection[int], operands: Operands[Any], model: Array
    ) -> tuple[ChunkLoss[Any, Any], list[Array]]:
        """The loss for tiles of so many tokens, and its params, which the closure held.

        The tiles will vary across devices as the model does.
        """


@runtime_checkable
class TracedLoss(Protocol):
    """What a `RowLoss` becomes. JAX differentiates it, and may be unable to by some arguments."""

    def differentiating(self, logits: bool, params: Any, per_token: Any) -> ChunkLoss[Any, Any]:
        """The loss, with cotangents for only those arrays whose flag is set."""


class Exponentials(NamedTuple, Generic[Summary]):
    """What one pass over a tile's logits leaves."""

    values: Array
    """The slopes by the logits of all classes but the label, up to a factor for each token."""
    summary: Summary
    label_gain: Array
    """The slope of whatever the loss does to the label's logit before its softmax."""
    overflows: Array
    """Whether the token needs the exact shift."""


class ExponentialLoss(ChunkLoss[Params, Summary], Protocol):
    """A loss whose slope, but for the label's, is a multiple of each logit's exponential."""

    def exponentials(self, tile: Tile, params: Params, *, exact: bool) -> Exponentials[Summary]:
        """Shifts each row by a guess at its maximum, or in one more pass by the exact one."""

    def merge(self, a: Summary, b: Summary) -> Summary:
        """The summary of two disjoint tiles."""

    def factors(
        self, own: Exponentials[Summary], whole: Summary, labels: Array, params: Params
    ) -> tuple[Array, Array]:
        """What multiplies a row of `own.values`, and the slope by the label's logit."""
