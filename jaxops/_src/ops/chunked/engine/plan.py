"""Chooses how a loss walks its logits. `docs/recipes.md` has the same choices as a table.

The form follows from the call alone. A platform has a say only in the size of the tiles.
"""

import math
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import jax

from jaxops._src.core.arrays import is_static
from jaxops._src.ops.chunked.engine.loss import ChunkLoss


class Form(Enum):
    """What the forward pass does for the gradients."""

    SUMMARY = "nothing: the backward pass makes the logits again, by classes"
    GRADIENTS = "it forms them, by tokens, and the backward pass scales them"
    KEPT = "it keeps the slopes of the logits, and the backward pass multiplies them"


class Call(NamedTuple):
    """What is known of a call before it runs. The sizes are one device's, and may be symbols."""

    tokens: int
    features: int
    classes: int
    lanes: int
    """The lanes of a `vmap` that share the kernel, as far as they are in sight."""
    loss: ChunkLoss[Any, Any]
    learned: set[str]
    """Which of `hidden`, `kernel`, `bias`, `params` and `per_token` are differentiated."""
    reduced: bool
    masked: bool
    """Whether there is a mask that is worth sorting the tokens by."""
    chunk_size: int | None
    kernel_itemsize: int
    narrow: bool
    """Whether the backward products take the logits' cotangent in bfloat16."""


class Platform(NamedTuple):
    """The tiles that suit a kind of device."""

    fewest_tokens: int
    """With fewer in a chunk, reading the kernel takes longer than the product."""
    tokens: int
    """With fewer in a chunk, adding to the kernel's gradient takes longer than the product."""
    most_tokens: int
    """With more in a chunk, that addition is negligible."""
    token_parts: int
    """The chunks of tokens to aim for under a frozen kernel."""
    class_parts: int
    """The fewest chunks of classes. A chunk's part of the kernel is copied, and has a gradient."""
    logits: int
    """The logits that a tile aims for."""
    copies_kernel: bool = False
    """Whether a kernel is transposed or widened as a whole before it enters a loop."""


CPU = Platform(
    fewest_tokens=128,
    tokens=512,
    most_tokens=512,
    token_parts=24,
    class_parts=16,
    logits=2**23,
    copies_kernel=True,
)
ACCELERATOR = Platform(
    fewest_tokens=512, tokens=1024, most_tokens=2048, token_parts=16, class_parts=8, logits=2**28
)


class Size(NamedTuple):
    """That of a tile, where `None` is the whole axis."""

    tokens: Any
    classes: Any
    unrolled: bool = False
    """Whether the loop that takes the kernel is unrolled, so that a tied table is not copied."""
    in_branches: bool = False
    """Whether each chunk of classes runs in a branch, so that only its own part is converted."""


#: The size on the CPU, and that on accelerators.
Sizes = tuple[Size, Size]


class Plan(NamedTuple):
    """A form, and its tiles."""

    form: Form
    forward: Sizes
    backward: Sizes
    """For a backward pass that makes the logits again. Any form may come to need one."""
    alignment: int
    """The classes are padded to a multiple of this."""


_SMALL = 2**20  # so few logits are not worth a second tile
_ALIGNMENT = 128  # accelerators multiply tiles of this width
_FEWEST_CLASSES = 256
_MOST_UNROLLED = 32  # more steps would compile too slowly
_FEWEST_ADDED = 512  # the tokens of a lane that are added to its gradient at once


def has_many_tokens(tokens: int, features: int) -> bool:
    """Whether the logits outweigh a float32 gradient of the kernel and what is added to it."""
    return not is_static(tokens) or tokens >= 2 * features


def choose(call: Call) -> Plan:
    """The plan for a call."""
    form, static = _form(call), is_static(call.tokens, call.classes)
    if call.loss.needs_all == "classes":
        forward = _on_each_platform(_for_a_function, form, call)
        backward = _on_each_platform(_for_a_function, Form.SUMMARY, call)
    else:
        forward = backward = _on_each_platform(_by_classes, call)
        # Over classes, each pass would make the logits again.
        rereads = static and call.loss.passes > 1 and has_many_tokens(call.tokens, call.features)
        if form is not Form.SUMMARY or rereads:
            forward = _on_each_platform(_by_tokens, form, call)

    # cuBLAS would pad and copy the operands of every product.
    ragged = call.narrow and static and call.classes % 16 != 0 and forward[1].classes is None
    aligns = ragged and call.loss.needs_all != "tokens"
    return Plan(form, forward, backward, _ALIGNMENT if aligns else 1)


def _on_each_platform(size: Callable[..., Size], *args: Any) -> Sizes:
    return size(*args, CPU), size(*args, ACCELERATOR)


def heights(call: Call) -> set[int]:
    """The tokens that a tile of a user's function may have, whatever is learned."""
    found = choose(call._replace(learned={"kernel"}))
    return {call.tokens if x.tokens is None else x.tokens for x in found.forward + found.backward}


def aligned_tokens(call: Call) -> int:
    """The tokens to pad a call to. cuBLAS would pad and copy the slopes that are kept."""
    is_kept = _form(call._replace(learned={"kernel"})) is Form.KEPT
    is_large = is_kept and call.tokens > 4 * _ALIGNMENT
    return call.tokens + -call.tokens % 64 if is_large else call.tokens  # a quarter is aligned too


def _form(call: Call) -> Form:
    loss, learned = call.loss, call.learned
    static, many = is_static(call.tokens, call.classes), has_many_tokens(call.tokens, call.features)
    by_tokens = loss.needs_all == "classes"
    if not learned or loss.needs_all == "tokens" or not (static or by_tokens):
        return Form.SUMMARY
    # A kernel of one byte is converted for its products, and a chunk of tokens needs all of it.
    if call.kernel_itemsize == 1 and not by_tokens:
        return Form.SUMMARY
    # Collectives add up the devices' gradients, which must have their true cotangents by then.
    if loss.communicates and "params" in learned:
        return Form.SUMMARY
    if loss.keeps_slopes and {"kernel"} <= learned <= {"hidden", "kernel", "bias"}:
        # The slopes must be about the size of a float32 gradient of the kernel, or less. Under
        # `vmap` they take two more passes to store, which a sum of many tokens can do without.
        slower = call.lanes > 1 and call.reduced and many
        if call.tokens <= 3 * call.features and not call.chunk_size and not slower:
            return Form.KEPT
    if learned <= {"hidden", "per_token"} or (call.reduced and (many or by_tokens)):
        return Form.GRADIENTS
    return Form.SUMMARY


def _for_a_function(form: Form, call: Call, on: Platform) -> Size:
    """A user's function is traced before anything is known to be learned, so for few heights."""
    if not is_static(call.tokens):
        return Size(jax.core.min_dim(call.tokens, call.chunk_size or on.tokens), None)
    # Kept slopes are added to nothing, and the function's arrays come on top of them.
    size = _by_tokens(
        Form.GRADIENTS, call._replace(learned=set() if form is Form.KEPT else {"kernel"}), on
    )
    return size._replace(unrolled=_unrolls_tokens(call, on, size.tokens))


def _by_tokens(form: Form, call: Call, on: Platform) -> Size:
    """Whole rows. Under a mask the chunks stay small, so that more of them are skipped."""
    most = on.tokens if call.masked else max(on.most_tokens, on.logits // call.classes)
    eighth = math.ceil(call.tokens / 8 / _ALIGNMENT) * _ALIGNMENT  # or a ninth chunk would be left
    if form is Form.GRADIENTS and "kernel" in call.learned:
        rows = max(on.tokens if call.lanes == 1 else _FEWEST_ADDED, min(eighth, most))
    elif form is Form.KEPT and 2 * call.tokens <= call.features:
        rows = call.tokens  # their logits are gone before the kernel's gradient, which is larger
    elif form is Form.SUMMARY:
        rows = on.tokens // call.lanes
    else:  # nothing is added up, so a chunk need only be worth reading the kernel for
        share = eighth if form is Form.KEPT else call.tokens // on.token_parts
        rows = max(on.fewest_tokens // call.lanes, min(share, most))
    rows = max(rows, _SMALL // call.classes, 1)
    height = _even_size(call.tokens, call.chunk_size or rows)
    return Size(height, None, _unrolls_tokens(call, on, height))


def _by_classes(call: Call, on: Platform) -> Size:
    """Whole columns, unless `chunk_size` bounds them or a mask lets chunks of tokens be skipped."""
    limit, whole = call.chunk_size, call.loss.needs_all == "tokens"
    if not is_static(call.tokens, call.classes):
        if whole or not limit:
            return Size(None, _even_size(call.classes, limit or 1024))
        return Size(jax.core.min_dim(call.tokens, limit), _even_size(call.classes, 1024))
    tokens, converted = call.tokens * call.lanes, call.kernel_itemsize == 1
    if not limit and not converted and 32 * tokens < call.features * call.kernel_itemsize:
        return Size(None, None)  # all logits are less than an eighth of the kernel
    height = None
    if call.masked and not whole:
        rows = max(on.tokens, _SMALL // call.classes)
        height = _even_size(call.tokens, min(rows, limit or rows))
    elif limit and not whole:  # a tile has a part of the classes, and so room for more tokens
        height = _even_size(call.tokens, limit * on.class_parts)
    rows, parts = max(1, height or call.tokens), on.token_parts if converted else on.class_parts
    width = min(on.logits // (rows * call.lanes * call.loss.summaries), -(-call.classes // parts))
    width = max(width, _FEWEST_CLASSES, _SMALL // max(1, tokens, call.features))
    width = min(width, max(1, limit * call.classes // rows)) if limit else width
    unrolled = _is_copied(call, on) and call.classes <= _MOST_UNROLLED * width
    in_branches = unrolled or (_is_copied(call, on) and call.kernel_itemsize < 4)
    return Size(height, _even_size(call.classes, width), unrolled, in_branches)


def _is_copied(call: Call, on: Platform) -> bool:
    """Whether a loop would copy so large a kernel that it is worth avoiding."""
    return on.copies_kernel and is_static(call.classes) and call.features * call.classes >= 2**24


def _unrolls_tokens(call: Call, on: Platform, height: int | None) -> bool:
    # A branch, a cast or the kernel's gradient would take as much as the copy.
    gains = not call.masked and call.kernel_itemsize >= 4 and "kernel" not in call.learned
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
