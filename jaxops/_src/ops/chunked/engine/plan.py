"""Chooses how a loss walks its logits. `docs/recipes.md` has the same choices as a table."""

import math
from enum import Enum
from typing import NamedTuple

import jax

from jaxops._src.core.arrays import is_static
from jaxops._src.ops.chunked.engine.loss import Traits
from jaxops._src.ops.chunked.engine.tile import Learned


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
    traits: Traits
    learned: Learned
    reduced: bool
    masked: bool
    """Whether there is a mask that is worth sorting the tokens by."""
    in_backward: bool
    """Whether the forward pass is over, and did not prepare for these gradients."""
    chunk_size: int | None
    kernel_itemsize: int
    bfloat16: bool
    """Whether the operands are bfloat16, and the matmul precision lets the cotangent be too."""


class Platform(NamedTuple):
    """What suits a kind of device."""

    accelerator: bool
    """Whether products of bfloat16 are faster than those of float32, and passes are dear."""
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


CPU = Platform(
    accelerator=False,
    fewest_tokens=128,
    tokens=512,
    most_tokens=512,
    token_parts=24,
    class_parts=16,
    logits=2**23,
)
ACCELERATOR = Platform(
    accelerator=True,
    fewest_tokens=512,
    tokens=1024,
    most_tokens=2048,
    token_parts=16,
    class_parts=8,
    logits=2**28,
)


class Plan(NamedTuple):
    """A form, and the size of its tiles, where `None` is the whole axis."""

    form: Form
    tokens: int | None
    classes: int | None
    narrow: bool = False
    """Whether the backward products take the logits' cotangent in bfloat16."""
    one_pass: bool = False
    """Whether the forward pass reads the logits once, for their `Exponentials`."""
    alignment: int = 1
    """The classes are padded to a multiple of this."""
    unrolled: bool = False
    """Whether the loop that takes the kernel is unrolled."""
    skips: bool = False
    """Whether chunks of masked tokens are skipped."""


_SMALL = 2**20  # so few logits are not worth a second tile
_LANES = 128  # accelerators multiply tiles of this width
_FEWEST_CLASSES = 256
_FEWEST_ADDED = 512  # the tokens of a lane that are added to its gradient at once


def has_many_tokens(tokens: int, features: int) -> bool:
    """Whether the logits outweigh a float32 gradient of the kernel and what is added to it."""
    return not is_static(tokens) or tokens >= 2 * features


def choose(call: Call, on: Platform) -> Plan:
    """The plan for a call on a platform."""
    learned, many = call.learned, has_many_tokens(call.tokens, call.features)
    narrow = on.accelerator and call.bfloat16
    static = is_static(call.tokens, call.classes)
    one_pass = narrow and static and call.traits.exponential and not learned.params
    only_hidden = learned == Learned(hidden=True, kernel=False, bias=False, params=False)

    if call.traits.reads_rows:
        plan = Plan(_form_of_rows(call, narrow and static), _height_of_rows(call, on), None)
    elif not static or call.traits.reads_columns or call.in_backward:
        plan = _by_classes(call, on)
    elif one_pass and learned.kernel and _may_keep(call):
        plan = _by_tokens(Form.KEPT, call, on)
    elif (any(learned) and call.reduced and many) or (only_hidden and on.accelerator):
        plan = _by_tokens(Form.GRADIENTS, call, on)
    elif call.traits.passes > 1 and many:  # over classes, each pass would make the logits again
        plan = _by_tokens(Form.SUMMARY, call, on)
    else:
        plan = _by_classes(call, on)

    # cuBLAS would pad and copy the operands of every product.
    ragged = narrow and plan.classes is None and static and call.classes % 16 != 0
    unrolled = static and not on.accelerator and _is_worth_unrolling(call, plan)
    alignment = _LANES if ragged and not call.traits.reads_columns else 1
    skips = call.masked and static and not call.traits.communicates
    return plan._replace(
        narrow=narrow, one_pass=one_pass, alignment=alignment, unrolled=unrolled, skips=skips
    )


def _form_of_rows(call: Call, narrow: bool) -> Form:
    """For a `RowLoss`, which can only walk over tokens."""
    learned = call.learned
    # Collectives add up the devices' gradients, which must have their true cotangents by then.
    if call.in_backward or not any(learned) or (call.traits.communicates and learned.params):
        return Form.SUMMARY
    if narrow and learned.kernel and not (learned.params or learned.per_token) and _may_keep(call):
        return Form.KEPT
    summed_over_tokens = learned.kernel or learned.bias or learned.params
    return Form.GRADIENTS if call.reduced or not summed_over_tokens else Form.SUMMARY


def _height_of_rows(call: Call, on: Platform) -> int | None:
    """The tokens in a tile of a `RowLoss`. It is traced before anything is known to be learned."""
    if not is_static(call.tokens):
        return jax.core.min_dim(call.tokens, call.chunk_size or on.tokens)
    everything = call._replace(learned=Learned(*[True] * len(Learned._fields)))
    return _by_tokens(Form.GRADIENTS, everything, on).tokens


def _may_keep(call: Call) -> bool:
    """Whether the slopes are about the size of a float32 gradient of the kernel, or less."""
    # Under `vmap` they take two more passes to store, which a sum of many tokens can do without.
    slower = call.lanes > 1 and call.reduced and has_many_tokens(call.tokens, call.features)
    return call.tokens <= 3 * call.features and not call.chunk_size and not slower


def _by_tokens(form: Form, call: Call, on: Platform) -> Plan:
    """Whole rows. Under a mask the chunks stay small, so that more of them are skipped."""
    most = on.tokens if call.masked else max(on.most_tokens, on.logits // call.classes)
    if form is Form.GRADIENTS and call.learned.kernel:
        rows = max(on.tokens if call.lanes == 1 else _FEWEST_ADDED, min(call.tokens // 8, most))
    elif form is Form.KEPT and 2 * call.tokens <= call.features:
        rows = call.tokens  # their logits are gone before the kernel's gradient, which is larger
    elif form is Form.SUMMARY:
        rows = on.tokens // call.lanes
    else:  # nothing is added up, so a chunk need only be worth reading the kernel for
        parts = 8 if form is Form.KEPT else on.token_parts
        rows = max(on.fewest_tokens // call.lanes, min(call.tokens // parts, most))
    rows = max(rows, _SMALL // call.classes, 1)
    return Plan(form, _even_size(call.tokens, call.chunk_size or rows), None)


def _by_classes(call: Call, on: Platform) -> Plan:
    """Whole columns, unless `chunk_size` bounds them or a mask lets chunks of tokens be skipped."""
    limit, whole = call.chunk_size, call.traits.reads_columns
    if not is_static(call.tokens, call.classes):
        if whole or not limit:
            return Plan(Form.SUMMARY, None, _even_size(call.classes, limit or 1024))
        return Plan(
            Form.SUMMARY, jax.core.min_dim(call.tokens, limit), _even_size(call.classes, 1024)
        )
    tokens = call.tokens * call.lanes
    if not limit and 32 * tokens < call.features * call.kernel_itemsize:
        return Plan(Form.SUMMARY, None, None)  # all logits are less than an eighth of the kernel
    height = None
    if call.masked and not whole:
        rows = max(on.tokens, _SMALL // call.classes)
        height = _even_size(call.tokens, min(rows, limit or rows))
    elif limit and not whole:  # a tile has a part of the classes, and so room for more tokens
        height = _even_size(call.tokens, limit * on.class_parts)
    rows = max(1, height or call.tokens)
    width = min(
        on.logits // (rows * call.lanes * call.traits.summaries), -(-call.classes // on.class_parts)
    )
    width = max(width, _FEWEST_CLASSES, _SMALL // max(1, tokens, call.features))
    width = min(width, max(1, limit * call.classes // rows)) if limit else width
    return Plan(Form.SUMMARY, height, _even_size(call.classes, width))


def _even_size(total: int, limit: int) -> int | None:
    """The size of the fewest equal chunks of at most `limit`; `None` if one will do."""
    if not is_static(total):
        return limit
    if total <= limit:
        return None
    step = _LANES if limit >= 2 * _LANES else 1
    count = math.ceil(total / (limit // step * step))
    return math.ceil(total / count / step) * step


def _is_worth_unrolling(call: Call, plan: Plan) -> bool:
    """XLA:CPU copies a transposed table that enters a loop, and compiles an unrolled one slowly."""
    if call.features * call.classes < 2**24:
        return False
    if plan.classes:
        return call.classes <= 32 * plan.classes
    # Here a branch, a cast or the kernel's gradient would take as much as the copy.
    gains = not call.masked and call.kernel_itemsize >= 4 and not call.learned.kernel
    return gains and call.tokens <= 32 * (plan.tokens or 0)
