"""The backward rule of a chunked loss on one device."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.core.arrays import is_static, masked
from jaxops._src.core.rule import chain, differentiable
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.ops.chunked.engine import forms, plan
from jaxops._src.ops.chunked.engine.forms import Walk
from jaxops._src.ops.chunked.engine.loops import Window, zeros
from jaxops._src.ops.chunked.engine.loss import ChunkLoss, Results, Summary
from jaxops._src.ops.chunked.engine.mesh import ClassAxis
from jaxops._src.ops.chunked.engine.operands import Operands, Params, nones, zero_rows
from jaxops._src.ops.chunked.engine.plan import Call, Form
from jaxops._src.ops.chunked.engine.tile import Slopes, constant_outside, operand_type

T = TypeVar("T")
#: The matmul precisions that ask no more of an operand than bfloat16 gives.
_COARSE = (None, "default", "bfloat16", "BF16_BF16_BF16", "BF16_BF16_F32")


@dataclasses.dataclass(frozen=True)
class Options(Generic[Params, Summary]):
    """All that is static about a call."""

    loss: ChunkLoss[Params, Summary]
    chunk_size: int | None
    axis: ClassAxis
    lanes: int
    precision: str | None
    """The default matmul precision of the call. The rule is traced later, maybe under another."""
    num_classes: int | None
    """The classes that exist, if the kernel has more columns."""
    skips: bool
    """Whether there is a mask that is worth sorting the tokens by."""


def numbered(operands: Operands[Params], options: Options[Params, Summary]) -> Operands[Params]:
    """The operands, with the class of each column, and with a teacher that is constant."""
    rows, columns, params = operands
    # Stopped outside the rule, the kernel would be a new residual, which a `scan` stacks.
    teacher = rows.teacher_hidden, columns.teacher_kernel, columns.teacher_bias
    hidden, kernel, bias = lax.stop_gradient(teacher)
    classes = options.axis.classes(columns.width)
    own = None if options.num_classes is None else classes < options.num_classes
    columns = columns._replace(teacher_kernel=kernel, teacher_bias=bias, classes=classes, own=own)
    return Operands(rows._replace(teacher_hidden=hidden), columns, params)


def describe(
    operands: Operands[Params], learned: Operands[Params], options: Options[Params, Summary]
) -> Call:
    """What a plan must know of a call, given a flag for each operand that is differentiated."""
    rows, columns, _ = operands
    (tokens, features), classes = rows.hidden.shape, columns.kernel.shape[1]
    narrow = operand_type(rows.hidden, columns.kernel) == jnp.bfloat16
    narrow = narrow and options.precision in _COARSE
    flags = {"hidden": learned.rows.hidden, "per_token": learned.rows.per_token}
    flags |= {"kernel": learned.columns.kernel, "bias": learned.columns.bias}
    named = flags | {"params": learned.params}
    return Call(
        tokens,
        features,
        classes,
        options.lanes,
        loss=options.loss.specialized(learned, narrow and is_static(tokens, classes)),
        learned={name for name, tree in named.items() if any(jax.tree.leaves(tree))},
        reduced=rows.shares is not None,
        masked=options.skips,
        chunk_size=options.chunk_size,
        kernel_itemsize=columns.kernel.dtype.itemsize,
        narrow=narrow,
    )


def _walk(
    operands: Operands[Params], learned: Operands[Params], options: Options[Params, Summary]
) -> Walk[Params, Summary]:
    call = describe(operands, learned, options)
    chosen, operands = plan.choose(call), numbered(operands, options)
    return Walk(
        call.loss,
        operands._replace(columns=operands.columns.padded(chosen.alignment)),
        learned,
        options.axis,
        chosen,
        narrow=call.narrow,
        skips=call.masked and is_static(call.tokens, call.classes) and not call.loss.communicates,
        padded=options.num_classes is not None,
    )


class _Saved(NamedTuple, Generic[Params, Summary]):
    """The summary, and what the form did for the gradients. The rest holds only `None`s."""

    summary: Summary
    gradients: Operands[Params]
    unit: Any = None
    slopes: Slopes = Slopes._make([None] * len(Slopes._fields))


def _results(walk: Walk[Params, Summary], summary: Summary) -> tuple[Results, object]:
    rows, _, params = walk.operands
    return zero_rows(walk.loss.value(summary, rows.labels, params), rows.where)


def _forward(
    operands: Operands[Params],
    *,
    learned: tuple[Operands[Params]],
    options: Options[Params, Summary],
) -> tuple[tuple[Results, object], _Saved[Params, Summary]]:
    walk = _walk(operands, *learned, options)
    if walk.plan.form is Form.SUMMARY:
        saved = _Saved(forms.summarize(walk), nones(operands))
    elif walk.plan.form is Form.GRADIENTS:
        saved = _Saved(*forms.with_gradients(walk))
    else:
        summary, slopes = forms.with_slopes(walk)
        saved = _Saved(summary, nones(operands), slopes=slopes)
    results, aux = _results(walk, saved.summary)
    if operands.rows.shares is not None:
        results = Results(safe_mul(operands.rows.shares, results.losses).sum())
    return options.axis.on_first_device((results, aux)), saved


def _backward(
    g: Results,
    saved: _Saved[Params, Summary],
    operands: Operands[Params],
    *,
    learned: tuple[Operands[Params]],
    prepared: bool,
    options: Options[Params, Summary],
) -> tuple[Operands[Params]]:
    walk, (rows, columns, _) = _walk(operands, *learned, options), operands
    if g.losses is None:
        shape = (rows.hidden.shape[0], 1) if rows.shares is None else ()
        g = g._replace(losses=zeros(jax.ShapeDtypeStruct(shape, operands.dtype), rows.hidden))
    own = options.axis.on_first_device(g)
    g = options.axis.sum(own)
    each = zero_rows(
        g if rows.shares is None else Results(chain(g.losses, rows.shares)), rows.where
    )

    # The forward pass has prepared for the cotangent of the losses alone.
    if walk.plan.form is Form.SUMMARY or not prepared or jax.tree.leaves(g.others):
        found = forms.from_summary(walk, each, saved.summary)
    elif walk.plan.form is Form.KEPT:
        found = forms.from_slopes(walk, each.losses, saved.slopes)
    else:
        factor = (each if rows.shares is None else g).losses * saved.unit
        found = jax.tree.map(lambda x: chain(factor, x), saved.gradients)

    drows, dcolumns = found.rows, found.columns
    if walk.plan.alignment > 1:
        dcolumns = Window(-1, columns.kernel.shape[1]).take(dcolumns)
    if options.num_classes:  # forward mode transposes this rule, and the padding may have tangents
        counted = numbered(operands, options).columns.counted
        dcolumns = jax.tree.map(lambda x: constant_outside(x, counted), dcolumns)
    if drows.hidden is not None and drows.hidden.dtype != rows.hidden.dtype:
        drows = drows._replace(hidden=options.axis.balance(drows.hidden, columns.kernel))
    if walk.learned.rows.shares:
        losses = _results(walk, saved.summary)[0].losses
        drows = drows._replace(shares=masked(chain(own.losses, losses), rows.where))
    return (Operands(drows, dcolumns, found.params),)


def _at_its_precision(fun: Callable[..., T]) -> Callable[..., T]:
    def call(*args: Any, options: Options[Any, Any], **keywords: Any) -> T:
        precision = options.precision or jax.config.jax_default_matmul_precision
        with jax.default_matmul_precision(precision):
            return fun(*args, options=options, **keywords)

    return call


#: `in_tiles(operands, options=)` gives each token's `Results`, or the sum of their losses by their
#: shares, and then the results without a gradient. Of the devices that share the classes, only the
#: first has them.
in_tiles = differentiable(
    _at_its_precision(_forward), _at_its_precision(_backward), has_aux=True, selective=True
)
