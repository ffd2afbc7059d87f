"""The three strategies, each with its forward and its backward pass."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import DType, float_type
from jaxops._src.fused_losses.engine.loops import (
    ChunkWindow,
    TokenChunks,
    merged_over_classes,
    over_classes,
    zeros,
)
from jaxops._src.fused_losses.engine.loss import (
    ChunkLoss,
    Devices,
    LossResults,
    Summary,
    TileCotangents,
    Tiles,
    one_tile,
)
from jaxops._src.fused_losses.engine.operands import (
    ClassArrays,
    Operands,
    Params,
    TokenArrays,
    nones,
    zero_rows,
)
from jaxops._src.fused_losses.engine.plan import Plan, TileSize, TileSizes
from jaxops._src.fused_losses.engine.tile import (
    ScaledDerivatives,
    Tile,
    head_gradients,
    rounding_unit,
)
from jaxops._src.numerics import platform

T = TypeVar("T")


@dataclass(frozen=True)
class PlannedCall(Generic[Params, Summary]):
    """One device's share of a call, with the plan for it."""

    loss: ChunkLoss[Params, Summary]
    operands: Operands[Params]
    differentiated: Operands[Params]
    """A flag for each operand: whether it is differentiated."""
    devices: Devices
    plan: Plan
    bfloat16_cotangent: bool
    """Whether the backward products take the logits' cotangent in bfloat16."""
    skips: bool
    """Whether chunks of masked tokens are skipped."""
    padded: bool
    """Whether the user's kernel has columns that do not count."""

    def chunks(self, sizes: TileSizes, extra: Any = None) -> TokenChunks:
        """The chunks of tokens for these tiles. `extra` has further arrays with a row for each."""
        skips = self.skips and any(size.tokens is not None for size in sizes)
        return TokenChunks(self.operands.rows._replace(shares=None), extra, skips=skips)

    def tile(self, rows: TokenArrays, columns: ClassArrays | None = None) -> Tile:
        """The tile of some tokens, and of some classes or all of this device's."""
        stand_ins = self.loss.needs_all == "classes"
        return Tile.of(rows, columns or self.operands.columns, stand_ins)

    def unit(self, g: LossResults) -> Array:
        """The number to divide the cotangents by and multiply gradients by: `rounding_unit`."""
        if not self.bfloat16_cotangent or self.loss.needs_true_cotangents:
            return jnp.ones_like(g.losses, shape=())
        return rounding_unit(jax.tree.leaves(g), self.loss.label_derivative(self.operands.params))

    def gradients(
        self,
        cotangents: TileCotangents[Any],
        g: LossResults,
        rows: TokenArrays,
        columns: ClassArrays,
        kernel_dtype: DType | None = None,
    ) -> Operands[Params]:
        """A tile's share of the gradients, from the `cotangents` that the loss gave for `g`."""
        (dlogits, dparams, per_token), differentiated = cotangents, self.differentiated
        idle = functools.reduce(operator.and_, (x == 0 for x in jax.tree.leaves(g)))
        head = head_gradients(
            dlogits,
            rows,
            columns,
            idle=idle.all(keepdims=True) if self.loss.needs_all == "tokens" else idle,
            differentiated=differentiated,
            bfloat16_cotangent=self.bfloat16_cotangent,
            padded=self.padded,
            kernel_dtype=kernel_dtype,
        )
        found = nones(self.operands).with_head(*head)
        if any(differentiated.rows.per_token):
            assert per_token is not None
            found = found._replace(rows=found.rows._replace(per_token=per_token))
        return (
            found._replace(params=dparams) if any(jax.tree.leaves(differentiated.params)) else found
        )


# `Strategy.RECOMPUTE_LOGITS` saves only a summary of each token. It works for any cotangent, and
# writes each part of the kernel's gradient once. Its price is a fourth matrix product, which
# recomputes the logits in the backward pass.


def summarize(planned: PlannedCall[Params, Summary]) -> Summary:
    """The summary of each token."""
    (_, columns, params), tokens = planned.operands, planned.chunks(planned.plan.forward)

    def by_classes(size: TileSize, rows: TokenArrays) -> Tiles:
        def one_pass(summarize: Callable[[Tile], T], merge: Callable[[T, T], T]) -> T:
            own = merged_over_classes(
                lambda x: summarize(planned.tile(rows, x)), merge, columns, size
            )
            return planned.devices.merge(own, merge)

        return one_tile(planned.tile(rows), planned.devices) if size.classes is None else one_pass

    def of_size(size: TileSize) -> Summary:
        return tokens.map(
            lambda rows, _: planned.loss.summarize(by_classes(size, rows), params), size
        )

    return tokens.restore(platform.tuned(of_size, *planned.plan.forward))


def backward_from_summary(
    planned: PlannedCall[Params, Summary], g: LossResults, summary: Summary
) -> Operands[Params]:
    """The gradients for any cotangent, from logits that are recomputed tile by tile."""
    (rows, columns, params), unit = planned.operands, planned.unit(g)
    tokens = planned.chunks(planned.plan.backward, (jax.tree.map(lambda x: x / unit, g), summary))

    def through(columns: ClassArrays, size: TileSize, onto: TokenArrays | None) -> Operands[Params]:
        """The gradients through some classes, with those of the tokens added to `onto`."""

        def step(
            rows: TokenArrays, extra: tuple[LossResults, Summary]
        ) -> tuple[Operands[Params], None]:
            g, summary = zero_rows(extra[0], rows.where), extra[1]
            cotangents = planned.loss.backward(g, summary, planned.tile(rows, columns), params)
            return planned.gradients(cotangents, g, rows, columns), None

        drows, dcolumns, dparams = tokens.add_up(step, size, onto)[0]
        dcolumns, dparams = jax.tree.map(lambda x: x * unit, (dcolumns, dparams))
        dkernel = jax.tree.map(lambda x: x.astype(float_type(columns.kernel)), dcolumns.kernel)
        return Operands(drows, dcolumns._replace(kernel=dkernel), dparams)

    def of_size(size: TileSize) -> Operands[Params]:
        def add_tile(
            total: Operands[Params], part: ClassArrays, at: ChunkWindow
        ) -> Operands[Params]:
            drows, dcolumns, dparams = through(part, size, total.rows)
            dparams = jax.tree.map(jnp.add, total.params, dparams)
            return Operands(drows, at.put(total.columns, dcolumns), dparams)

        if size.classes is None:
            return through(columns, size, None)
        return over_classes(add_tile, _no_gradients(planned), columns, size)

    found = platform.tuned(of_size, *planned.plan.backward)
    drows = jax.tree.map(lambda x: x * unit, tokens.restore(found.rows))
    return found._replace(rows=zero_rows(drows, rows.where))


def _no_gradients(planned: PlannedCall[Params, Summary]) -> Operands[Params]:
    """Zero gradients. The kernel's has the kernel's dtype, since each entry is written once."""
    (rows, columns, params), differentiated, dtype = (
        planned.operands,
        planned.differentiated,
        planned.operands.dtype,
    )
    head = (
        jax.ShapeDtypeStruct(rows.hidden.shape, dtype) if differentiated.rows.hidden else None,
        columns.kernel if differentiated.columns.kernel else None,
        jax.ShapeDtypeStruct(columns.kernel.shape[1:], dtype)
        if differentiated.columns.bias
        else None,
    )
    shapes = nones(planned.operands).with_head(*head)
    shapes = (
        shapes._replace(params=params) if any(jax.tree.leaves(differentiated.params)) else shapes
    )
    return zeros(shapes, rows.hidden)


# `Strategy.SAVE_GRADIENTS` computes the gradients in the forward pass, while a chunk's logits
# exist. So it must know the cotangents up to a factor, which the backward pass applies. That is one
# factor for all tokens of a sum, or one for each token if no gradient is summed over the tokens. It
# takes as many matrix products as stock JAX. Its price is a float32 gradient of the kernel.


def forward_with_gradients(
    planned: PlannedCall[Params, Summary],
) -> tuple[Summary, Operands[Params], Array]:
    """The summary, the gradients of the summed losses divided by a unit, and that unit."""
    (rows, columns, params), dtype = planned.operands, planned.operands.dtype
    g = jnp.ones_like(rows.hidden, dtype, (rows.hidden.shape[0], 1))
    g = g if rows.shares is None else rows.shares
    unit = jnp.ones((), dtype) if planned.loss.scales_rows else planned.unit(LossResults(g))
    tokens = planned.chunks(planned.plan.forward, g / unit)

    def step(rows: TokenArrays, g: Array) -> tuple[Operands[Params], Summary]:
        g = masked(g, rows.where)
        summary, cotangents = planned.loss.both_passes(
            g, planned.tile(rows), planned.devices, params
        )
        return planned.gradients(cotangents, LossResults(g), rows, columns), summary

    found, summary = platform.tuned(lambda size: tokens.add_up(step, size), *planned.plan.forward)
    drows, summary = tokens.restore((found.rows, summary))
    found = found._replace(rows=zero_rows(drows, rows.where))
    found = planned.loss.completed(found, masked(g / unit, rows.where), summary, planned.operands)
    return summary, found, unit


# `Strategy.SAVE_DERIVATIVES` saves the derivative of each token's loss by all its logits, in
# bfloat16. It works for any cotangent of the losses in three matrix products, and the kernel's
# gradient is one product in the kernel's dtype. With many features, the derivatives are about the
# size of the float32 gradient that they replace.


def forward_with_derivatives(
    planned: PlannedCall[Params, Summary],
) -> tuple[Summary, ScaledDerivatives]:
    """The summary of each token, and its derivatives, which stay in the order of the chunks."""
    tokens = planned.chunks(planned.plan.forward)

    def chunks(fun: Callable[[Tile], T], redo: tuple[T, Array] | None = None) -> T:
        def step(rows: TokenArrays, _: None) -> T:
            return fun(planned.tile(rows))

        return platform.tuned(lambda size: tokens.map(step, size, redo), *planned.plan.forward)

    summary, derivatives = planned.loss.derivatives(
        chunks, planned.devices, planned.operands.params
    )
    return tokens.restore(summary), derivatives


def backward_from_derivatives(
    planned: PlannedCall[Params, Summary], g: Array, derivatives: ScaledDerivatives
) -> Operands[Params]:
    """The gradients under the cotangent `g` of the losses."""
    columns, tokens, length = (
        planned.operands.columns,
        planned.chunks(planned.plan.forward, g),
        len(g),
    )

    def of_first(count: int) -> Operands[Params]:
        (rows, g), part = ChunkWindow(0, count).take((tokens.arrays, derivatives))
        cotangents = part.times(g), None, None
        found = planned.gradients(
            cotangents, LossResults(g), rows, columns, float_type(columns.kernel)
        )
        rest = [(0, length - count), (0, 0)]
        return found._replace(rows=jax.tree.map(lambda x: jnp.pad(x, rest), found.rows))

    if tokens.selected is None:
        found = of_first(length)
    else:
        # The selected tokens come first, so the products need only the shortest of three prefixes
        # that holds them all.
        counts = [-(-length // 4), -(-length // 2), length]
        shortest = (tokens.selected > jnp.array(counts[:-1], jnp.int32)).sum()
        found = lax.switch(shortest, [functools.partial(of_first, count) for count in counts])
    return found._replace(rows=tokens.restore(found.rows))
