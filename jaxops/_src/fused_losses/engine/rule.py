"""The `custom_vjp` of a fused loss on one device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import is_static, masked
from jaxops._src.core.marks import HELD, marked
from jaxops._src.core.rule import chain, differentiable
from jaxops._src.fused_losses.engine import plan, strategies
from jaxops._src.fused_losses.engine.loops import ChunkWindow, zeros
from jaxops._src.fused_losses.engine.loss import ChunkLoss, LossResults, Summary
from jaxops._src.fused_losses.engine.mesh import ClassAxis
from jaxops._src.fused_losses.engine.operands import Operands, Params, nones, zero_rows
from jaxops._src.fused_losses.engine.plan import CallDescription, Strategy
from jaxops._src.fused_losses.engine.strategies import PlannedCall
from jaxops._src.fused_losses.engine.tile import ScaledDerivatives, constant_outside, operand_type
from jaxops._src.jaxprs.rewriting import as_function
from jaxops._src.numerics.guarded import safe_mul

T = TypeVar("T")
#: The matmul precisions that ask no more of an operand than bfloat16 gives.
_COARSE = (None, "default", "bfloat16", "BF16_BF16_BF16", "BF16_BF16_F32")


@dataclasses.dataclass(frozen=True)
class StaticOptions(Generic[Params, Summary]):
    """The static arguments of a call."""

    loss: ChunkLoss[Params, Summary]
    chunk_size: int | None
    axis: ClassAxis
    batch_size: int
    precision: str | None
    """The default matmul precision of the call. JAX may trace the rule later, under another."""
    num_classes: int | None
    """The number of classes, if the kernel has more columns than that."""
    skips: bool
    """Whether there is a mask that is worth sorting the tokens by."""
    all_logits: bool = False
    """Whether all logits are computed at once, for a caller that has chunked the tokens itself."""


def numbered(
    operands: Operands[Params], options: StaticOptions[Params, Summary]
) -> Operands[Params]:
    """The operands, with the class of each column, and with `stop_gradient` on the teacher."""
    rows, columns, params = operands
    # Apply `stop_gradient` inside the rule. Outside it, JAX would save the stopped kernel as a
    # second residual, and a surrounding `scan` would stack one copy for each iteration.
    teacher = rows.teacher_hidden, columns.teacher_kernel, columns.teacher_bias
    hidden, kernel, bias = lax.stop_gradient(teacher)
    hidden = None if hidden is None else marked(HELD, hidden)
    classes = options.axis.classes(columns.width)
    own = None if options.num_classes is None else classes < options.num_classes
    columns = columns._replace(teacher_kernel=kernel, teacher_bias=bias, classes=classes, own=own)
    return Operands(rows._replace(teacher_hidden=hidden), columns, params)


def describe(
    operands: Operands[Params],
    differentiated: Operands[Params],
    options: StaticOptions[Params, Summary],
) -> CallDescription:
    """Describes a call to `plan`, given a flag for each operand: whether it is differentiated."""
    rows, columns, _ = operands
    (tokens, features), classes = rows.hidden.shape, columns.kernel.shape[1]
    bfloat16_cotangent = operand_type(rows.hidden, columns.kernel) == jnp.bfloat16
    bfloat16_cotangent = bfloat16_cotangent and options.precision in _COARSE
    flags = {"hidden": differentiated.rows.hidden, "per_token": differentiated.rows.per_token}
    flags |= {"kernel": differentiated.columns.kernel, "bias": differentiated.columns.bias}
    named = flags | {"params": differentiated.params}
    return CallDescription(
        tokens,
        features,
        classes,
        options.batch_size,
        loss=options.loss.specialized(
            differentiated, bfloat16_cotangent and is_static(tokens, classes)
        ),
        differentiated={name for name, tree in named.items() if any(jax.tree.leaves(tree))},
        reduced=rows.shares is not None,
        masked=options.skips,
        chunk_size=options.chunk_size,
        kernel_itemsize=columns.kernel.dtype.itemsize,
        bfloat16_cotangent=bfloat16_cotangent,
    )


def _planned(
    operands: Operands[Params],
    differentiated: Operands[Params],
    options: StaticOptions[Params, Summary],
) -> PlannedCall[Params, Summary]:
    call = describe(operands, differentiated, options)
    chosen, operands = plan.choose(call), numbered(operands, options)
    return PlannedCall(
        call.loss,
        operands._replace(columns=operands.columns.padded(chosen.alignment)),
        differentiated,
        options.axis,
        chosen,
        bfloat16_cotangent=call.bfloat16_cotangent,
        skips=call.masked and is_static(call.tokens, call.classes),
        padded=options.num_classes is not None,
    )


class _Residuals(NamedTuple, Generic[Params, Summary]):
    """The summary, and what the strategy saves. The other strategies' fields hold only `None`s."""

    summary: Summary
    gradients: Operands[Params]
    unit: Array | None = None
    derivatives: ScaledDerivatives = ScaledDerivatives._make(
        [None] * len(ScaledDerivatives._fields)
    )


def _results(planned: PlannedCall[Params, Summary], summary: Summary) -> tuple[LossResults, object]:
    rows, _, params = planned.operands
    return zero_rows(planned.loss.value(summary, rows.labels, params), rows.where)


def _forward(
    operands: Operands[Params],
    *,
    differentiated: tuple[Operands[Params]],
    options: StaticOptions[Params, Summary],
) -> tuple[tuple[LossResults, object], _Residuals[Params, Summary]]:
    planned = _planned(operands, *differentiated, options)
    if planned.plan.strategy is Strategy.RECOMPUTE_LOGITS:
        residuals = _Residuals(strategies.summarize(planned), nones(operands))
    elif planned.plan.strategy is Strategy.SAVE_GRADIENTS:
        residuals = _Residuals(*strategies.forward_with_gradients(planned))
    else:
        summary, derivatives = strategies.forward_with_derivatives(planned)
        residuals = _Residuals(summary, nones(operands), derivatives=derivatives)
    results, aux = _results(planned, residuals.summary)
    if operands.rows.shares is not None:
        results = LossResults(safe_mul(operands.rows.shares, results.losses).sum())
    return options.axis.on_first_device((results, aux)), residuals


def _backward(
    g: LossResults,
    residuals: _Residuals[Params, Summary],
    operands: Operands[Params],
    *,
    differentiated: tuple[Operands[Params]],
    prepared: bool,
    options: StaticOptions[Params, Summary],
) -> tuple[Operands[Params]]:
    planned, (rows, columns, _) = _planned(operands, *differentiated, options), operands
    if g.losses is None:
        shape = (rows.hidden.shape[0], 1) if rows.shares is None else ()
        g = g._replace(losses=zeros(jax.ShapeDtypeStruct(shape, operands.dtype), rows.hidden))
    own = options.axis.on_first_device(g)
    g = options.axis.sum(own)
    each = zero_rows(
        g if rows.shares is None else LossResults(chain(g.losses, rows.shares)), rows.where
    )

    # Saved gradients and derivatives serve only a cotangent of the losses, and only the inputs that
    # the forward pass knew to be differentiated. Any other case recomputes the logits.
    if (
        planned.plan.strategy is Strategy.RECOMPUTE_LOGITS
        or not prepared
        or jax.tree.leaves(g.others)
    ):
        found = strategies.backward_from_summary(planned, each, residuals.summary)
    elif planned.plan.strategy is Strategy.SAVE_DERIVATIVES:
        found = strategies.backward_from_derivatives(planned, each.losses, residuals.derivatives)
    else:
        assert residuals.unit is not None
        factor = (each if rows.shares is None else g).losses * residuals.unit
        found = jax.tree.map(lambda x: chain(factor, x), residuals.gradients)

    drows, dcolumns = found.rows, found.columns
    if planned.plan.alignment > 1:
        dcolumns = ChunkWindow(-1, columns.kernel.shape[1]).take(dcolumns)
    # Forward mode transposes this rule, and must ignore any tangent of the kernel's padding.
    if options.num_classes:
        counted = numbered(operands, options).columns.counted
        dcolumns = jax.tree.map(lambda x: constant_outside(x, counted), dcolumns)
    if drows.hidden is not None and drows.hidden.dtype != rows.hidden.dtype:
        drows = drows._replace(hidden=options.axis.balance(drows.hidden, columns.kernel))
    if planned.differentiated.rows.shares:
        losses = _results(planned, residuals.summary)[0].losses
        drows = drows._replace(shares=masked(chain(own.losses, losses), rows.where))
    return (Operands(drows, dcolumns, found.params),)


def _at_its_precision(fun: Callable[..., T]) -> Callable[..., T]:
    def call(*args: Any, options: StaticOptions[Any, Any], **keywords: Any) -> T:
        precision = options.precision or jax.config.jax_default_matmul_precision
        with jax.default_matmul_precision(precision):
            run = functools.partial(fun, *args, options=options, **keywords)
            if not options.loss.batch_axes:
                return run()
            # JAX calls a backward rule without the names of its `vmap`s, which a loop must know.
            closed, shapes = jax.make_jaxpr(
                run, axis_env=options.loss.batch_axes, return_shape=True
            )()
            return jax.tree.unflatten(jax.tree.structure(shapes), as_function(closed)())

    return call


#: `in_tiles(operands, options=)` returns each token's `LossResults`, or the sum of the losses times
#: their shares, and then the auxiliary results. Of the devices that share the classes, only the
#: first returns these. The others return zeros.
in_tiles = differentiable(
    _at_its_precision(_forward),
    _at_its_precision(_backward),
    has_aux=True,
    selective=True,
    transposes=lambda *_, options, **__: options.loss.is_linear,
)
