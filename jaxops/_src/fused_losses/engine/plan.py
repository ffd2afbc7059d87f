"""Chooses the strategy of a call, and the size of its tiles.

The strategy depends on the call alone. The platform decides only the size of the tiles.
`docs/recipes.md` has the same choices as a table, which a test compares with this file.
"""

import math
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import jax

from jaxops._src.core.arrays import is_static
from jaxops._src.fused_losses.engine.loss import ChunkLoss


class Strategy(Enum):
    """What the forward pass saves for the backward pass. The package's docstring has an example."""

    RECOMPUTE_LOGITS = "a summary of each token; the backward pass recomputes the logits"
    SAVE_GRADIENTS = "the gradients, from a loop over tokens; the backward pass scales them"
    SAVE_DERIVATIVES = "the derivatives by all logits; the backward pass multiplies them out"


class CallDescription(NamedTuple):
    """What is static about a call. The sizes are one device's, and may be symbolic."""

    tokens: int
    features: int
    classes: int
    batch_size: int
    """The batch elements of a `vmap` that share the kernel. A `vmap` beyond a `jit` is not seen."""
    loss: ChunkLoss[Any, Any]
    differentiated: set[str]
    """Which of `hidden`, `kernel`, `bias`, `params` and `per_token` are differentiated."""
    reduced: bool
    masked: bool
    """Whether there is a mask that is worth sorting the tokens by."""
    chunk_size: int | None
    kernel_itemsize: int
    bfloat16_cotangent: bool
    """Whether the backward products take the logits' cotangent in bfloat16."""


class TileLimits(NamedTuple):
    """The sizes of tiles that suit one kind of device."""

    fewest_tokens: int
    """With fewer tokens in a chunk, reading the kernel takes longer than the product."""
    tokens: int
    """With fewer tokens in a chunk, adding to the kernel's gradient is slower than the product."""
    most_tokens: int
    """With more tokens in a chunk, that addition is negligible."""
    token_parts: int
    """The number of chunks of tokens to aim for when the kernel is not differentiated."""
    class_parts: int
    """The fewest chunks of classes. Each copies its part of the kernel, and has a gradient."""
    logits: int
    """The number of logits to aim for in a tile."""
    copies_kernel: bool = False
    """Whether the compiler transposes or upcasts a whole kernel before it enters a loop."""


CPU = TileLimits(
    fewest_tokens=128,
    tokens=512,
    most_tokens=512,
    token_parts=24,
    class_parts=16,
    logits=2**23,
    copies_kernel=True,
)
ACCELERATOR = TileLimits(
    fewest_tokens=512, tokens=1024, most_tokens=2048, token_parts=16, class_parts=8, logits=2**28
)


class TileSize(NamedTuple):
    """The tokens and classes in a tile, where `None` is the whole axis. Either may be symbolic."""

    tokens: int | None
    classes: int | None
    unrolled: bool = False
    """Whether the loop that takes the kernel is unrolled, so that a tied table is not copied."""
    in_branches: bool = False
    """Whether each chunk of classes runs in a branch, so that only its own part is converted."""


#: The size on the CPU, and that on accelerators.
TileSizes = tuple[TileSize, TileSize]


class Plan(NamedTuple):
    """A strategy, and the size of the tiles in each pass."""

    strategy: Strategy
    forward: TileSizes
    backward: TileSizes
    """For a backward pass that recomputes the logits, which every strategy may fall back on."""
    alignment: int
    """The classes are padded to a multiple of this."""


# A call with so few logits is not worth a second tile.
_SMALL = 2**20
# Accelerators multiply matrices in blocks of this width.
_ALIGNMENT = 128
_FEWEST_CLASSES = 256
# An unrolled loop of more iterations would compile too slowly.
_MOST_UNROLLED = 32
# Under `vmap`, a chunk adds at least so many tokens to each batch element's gradient of the kernel.
_FEWEST_ADDED = 512


def has_many_tokens(tokens: int, features: int) -> bool:
    """Whether the logits outweigh a float32 gradient of the kernel plus one chunk's term of it."""
    return not is_static(tokens) or tokens >= 2 * features


def choose(call: CallDescription) -> Plan:
    """The plan for a call."""
    strategy, static = _strategy(call), is_static(call.tokens, call.classes)
    if call.loss.needs_all == "classes":
        forward = _on_each_platform(_for_user_function, strategy, call)
        backward = _on_each_platform(_for_user_function, Strategy.RECOMPUTE_LOGITS, call)
    else:
        forward = backward = _on_each_platform(_class_chunks, call)
        # A loss that reads its logits in several passes would recompute them for each pass of a
        # loop over classes. A loop over tokens computes them once.
        rereads = static and call.loss.passes > 1 and has_many_tokens(call.tokens, call.features)
        if strategy is not Strategy.RECOMPUTE_LOGITS or rereads:
            forward = _on_each_platform(_token_chunks, strategy, call)

    # In bfloat16, cuBLAS would pad and copy the operands of every product unless the number of
    # classes is a multiple of 16. So the engine pads the classes once.
    ragged = (
        call.bfloat16_cotangent and static and call.classes % 16 != 0 and forward[1].classes is None
    )
    aligns = ragged and call.loss.needs_all != "tokens"
    return Plan(strategy, forward, backward, _ALIGNMENT if aligns else 1)


def _on_each_platform(size: Callable[..., TileSize], *args: object) -> TileSizes:
    return size(*args, CPU), size(*args, ACCELERATOR)


def aligned_tokens(call: CallDescription) -> int:
    """The number of tokens to pad a call to, or cuBLAS would pad and copy the saved derivatives."""
    strategy = _strategy(call._replace(differentiated={"kernel"}))
    is_large = strategy is Strategy.SAVE_DERIVATIVES and call.tokens > 4 * _ALIGNMENT
    # The backward pass may multiply only a quarter of the tokens. With a multiple of 64, that
    # quarter is a multiple of 16 too.
    return call.tokens + -call.tokens % 64 if is_large else call.tokens


def _strategy(call: CallDescription) -> Strategy:
    loss, differentiated = call.loss, call.differentiated
    static, many = is_static(call.tokens, call.classes), has_many_tokens(call.tokens, call.features)
    by_tokens = loss.needs_all == "classes"
    if not differentiated or loss.needs_all == "tokens" or not (static or by_tokens):
        return Strategy.RECOMPUTE_LOGITS
    # A kernel with entries of one byte is upcast for its products. A chunk of tokens would need all
    # of it upcast, and a chunk of classes needs only a part.
    if call.kernel_itemsize == 1 and not by_tokens:
        return Strategy.RECOMPUTE_LOGITS
    if loss.needs_true_cotangents:
        return Strategy.RECOMPUTE_LOGITS
    if loss.saves_derivatives and {"kernel"} <= differentiated <= {"hidden", "kernel", "bias"}:
        # The saved derivatives must be about the size of a float32 gradient of the kernel, or less.
        # Under `vmap`, storing them takes two more passes over memory, which a sum of many tokens
        # avoids by saving its gradients.
        slower = call.batch_size > 1 and call.reduced and many
        if call.tokens <= 3 * call.features and not call.chunk_size and not slower:
            return Strategy.SAVE_DERIVATIVES
    if differentiated <= {"hidden", "per_token"} or (call.reduced and (many or by_tokens)):
        return Strategy.SAVE_GRADIENTS
    return Strategy.RECOMPUTE_LOGITS


def _for_user_function(strategy: Strategy, call: CallDescription, on: TileLimits) -> TileSize:
    """Tiles with all classes, which leave room for the intermediates of a user's function."""
    if not is_static(call.tokens):
        return TileSize(jax.core.min_dim(call.tokens, call.chunk_size or on.tokens), None)
    # `SAVE_DERIVATIVES` accumulates no gradient of the kernel, and the function's intermediates
    # come on top of its residuals. So it takes the smaller chunks of a constant kernel.
    accumulated = set() if strategy is Strategy.SAVE_DERIVATIVES else {"kernel"}
    size = _token_chunks(Strategy.SAVE_GRADIENTS, call._replace(differentiated=accumulated), on)
    return size._replace(unrolled=_unrolls_tokens(call, on, size.tokens))


def _token_chunks(strategy: Strategy, call: CallDescription, on: TileLimits) -> TileSize:
    """Tiles with all classes. Under a mask they stay small, so that more of them are skipped."""
    most = on.tokens if call.masked else max(on.most_tokens, on.logits // call.classes)
    # An eighth of the tokens is rounded up, since rounding down would leave a ninth chunk.
    eighth = math.ceil(call.tokens / 8 / _ALIGNMENT) * _ALIGNMENT
    if strategy is Strategy.SAVE_GRADIENTS and "kernel" in call.differentiated:
        rows = max(on.tokens if call.batch_size == 1 else _FEWEST_ADDED, min(eighth, most))
    elif strategy is Strategy.SAVE_DERIVATIVES and 2 * call.tokens <= call.features:
        # One chunk will do: the logits are freed before the larger gradient of the kernel exists.
        rows = call.tokens
    elif strategy is Strategy.RECOMPUTE_LOGITS:
        rows = on.tokens // call.batch_size
    else:  # No gradient is accumulated, so a chunk need only be worth reading the kernel for.
        share = eighth if strategy is Strategy.SAVE_DERIVATIVES else call.tokens // on.token_parts
        rows = max(on.fewest_tokens // call.batch_size, min(share, most))
    rows = max(rows, _SMALL // call.classes, 1)
    height = _even_size(call.tokens, call.chunk_size or rows)
    return TileSize(height, None, _unrolls_tokens(call, on, height))


def _class_chunks(call: CallDescription, on: TileLimits) -> TileSize:
    """Tiles with all tokens, unless `chunk_size` bounds them or a mask lets chunks be skipped."""
    limit, whole = call.chunk_size, call.loss.needs_all == "tokens"
    if not is_static(call.tokens, call.classes):
        if whole or not limit:
            return TileSize(None, _even_size(call.classes, limit or 1024))
        return TileSize(jax.core.min_dim(call.tokens, limit), _even_size(call.classes, 1024))
    tokens, converted = call.tokens * call.batch_size, call.kernel_itemsize == 1
    if not limit and not converted and 32 * tokens < call.features * call.kernel_itemsize:
        # All logits together take less than an eighth of the kernel's bytes.
        return TileSize(None, None)
    height = None
    if call.masked and not whole:
        rows = max(on.tokens, _SMALL // call.classes)
        height = _even_size(call.tokens, min(rows, limit or rows))
    elif limit and not whole:  # A tile with some of the classes has room for more tokens.
        height = _even_size(call.tokens, limit * on.class_parts)
    rows, parts = max(1, height or call.tokens), on.token_parts if converted else on.class_parts
    width = min(
        on.logits // (rows * call.batch_size * call.loss.summaries), -(-call.classes // parts)
    )
    width = max(width, _FEWEST_CLASSES, _SMALL // max(1, tokens, call.features))
    width = min(width, max(1, limit * call.classes // rows)) if limit else width
    unrolled = _is_copied(call, on) and call.classes <= _MOST_UNROLLED * width
    in_branches = unrolled or (_is_copied(call, on) and call.kernel_itemsize < 4)
    return TileSize(height, _even_size(call.classes, width), unrolled, in_branches)


def _is_copied(call: CallDescription, on: TileLimits) -> bool:
    """Whether a loop would copy so large a kernel that it is worth avoiding."""
    return on.copies_kernel and is_static(call.classes) and call.features * call.classes >= 2**24


def _unrolls_tokens(call: CallDescription, on: TileLimits, height: int | None) -> bool:
    # Unrolling avoids a copy of the kernel. That gains nothing if a branch, a cast or the kernel's
    # gradient takes as much memory as the copy would.
    gains = not call.masked and call.kernel_itemsize >= 4 and "kernel" not in call.differentiated
    return gains and _is_copied(call, on) and call.tokens <= _MOST_UNROLLED * (height or 0)


def _even_size(total: int, limit: int) -> int | None:
    """The size of the fewest equal chunks of at most `limit`; `None` if one will do."""
    if not is_static(total):
        return jax.core.min_dim(total, limit)
    if total <= limit:
        return None
    step = _ALIGNMENT if limit >= 2 * _ALIGNMENT else 1
    count = math.ceil(total / (limit // step * step))
    return math.ceil(total / count / step) * step
