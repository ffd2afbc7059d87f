"""What a chunked loss supplies, and what it is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array


class Chunk(NamedTuple):
    """Some classes of some tokens. What is given for each token has a last axis of length 1."""

    logits: Array
    """`hidden @ kernel + bias`, or -inf for a class that belongs to another chunk."""
    teacher_logits: Array | None
    labels: Array
    """Each token's label, counted over all classes."""
    positions: Array
    """Where that label stands in this chunk, or -1."""
    classes: Array
    """The class of each column."""


class Pass(NamedTuple):
    """One walk over the classes, which finds a few statistics of each token."""

    summarize: Callable[..., Any]
    """`(chunk, params, *results of earlier passes) -> statistics`."""
    merge: Callable[[Any, Any], Any]
    """Joins the statistics of two disjoint chunks."""


class ChunkLoss(Protocol):
    """A function of each token's logits. It is hashable, and its `params` are a tree of scalars."""

    @property
    def passes(self) -> Sequence[Pass]:
        """Their results, in a tuple, are the `summary` below."""

    @property
    def reads_columns(self) -> bool:
        """Whether a chunk must hold all tokens."""

    def value(self, summary: Any, labels: Array, params: Any) -> tuple[Any, Any]:
        """The results of each token: those with a gradient, and those without."""

    def backward(self, g: Any, summary: Any, chunk: Chunk, params: Any) -> tuple[Array, Any]:
        """The cotangent of the chunk's logits, and its share of those of `params`."""

    def steepest(self, params: Any) -> Array | float:
        """The size of the slope by a label's logit when the label is very unlikely."""


def summarize_whole(loss: ChunkLoss, chunk: Chunk, params: Any) -> tuple[Any, ...]:
    """The summary of a chunk that holds all classes."""
    summary: tuple[Any, ...] = ()
    for each in loss.passes:
        summary += (each.summarize(chunk, params, *summary),)
    return summary
