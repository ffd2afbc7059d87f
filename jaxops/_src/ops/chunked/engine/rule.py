"""The backward rule of a chunked loss on one device, which follows the plan for its platform."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import chain, differentiable
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.ops.chunked.engine import by_classes, by_tokens, kept
from jaxops._src.ops.chunked.engine.devices import ClassAxis
from jaxops._src.ops.chunked.engine.loops import Window, zeros
from jaxops._src.ops.chunked.engine.loss import ChunkLoss, Head, Operands, Params, Results, Summary
from jaxops._src.ops.chunked.engine.plan import ACCELERATOR, CPU, Call, Form, Plan, choose
from jaxops._src.ops.chunked.engine.tile import (
    Columns,
    Cotangent,
    Factors,
    Gradients,
    Learned,
    Rows,
)
from jaxops._src.ops.chunked.engine.walk import Cotangents, Walk

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Options(Generic[Params, Summary]):
    """All that is static about a call."""

    loss: ChunkLoss[Params, Summary]
    chunk_size: int | None
    axis: ClassAxis
    lanes: int
    exact_products: bool
    """Whether the caller asked for the highest matmul precision. The rule is traced later."""


class _Saved(NamedTuple, Generic[Params, Summary]):
    """The summary, and what the form did for the gradients."""

    summary: Summary
    gradients: Cotangents[Params] | None = None
    unit: Array | None = None
    slopes: Cotangent | None = None


def _or(tree: T, other: T) -> T:
    """The tree, with what the other has in the place of each `None`."""
    return jax.tree.map(
        lambda a, b: b if a is None else a, tree, other, is_leaf=lambda x: x is None
    )


def _nones(tree: T) -> T:
    return jax.tree.map(lambda _: None, tree)


def rows_and_columns(
    operands: Operands[Params], labels: Array, where: Array | None, axis: ClassAxis
) -> tuple[Rows[None], Columns]:
    """The operands, sorted by the axis along which a walk slices them."""
    (hidden, kernel, bias), fixed = operands.head, operands.fixed or (None, None, None)
    fixed_hidden, fixed_kernel, fixed_bias = fixed
    columns = Columns(kernel, bias, fixed_kernel, fixed_bias, axis.classes(kernel.shape[1]), None)
    return Rows(hidden, fixed_hidden, labels, where, None), columns


class _Inputs(Generic[Params, Summary]):
    def __init__(
        self,
        operands: Operands[Params],
        shares: Array | None,
        labels: Array,
        where: Array | None,
        options: Options[Params, Summary],
    ) -> None:
        self.operands, self.shares, self.options = operands, shares, options
        self.rows, self.columns = rows_and_columns(operands, labels, where, options.axis)

    def plans(self, learned: Learned, *, in_backward: bool = False) -> tuple[Plan, Plan]:
        """Those for the CPU and for accelerators."""
        hidden, kernel, _ = self.operands.head
        call = Call(
            tokens=hidden.shape[0],
            features=hidden.shape[1],
            classes=kernel.shape[1],
            lanes=self.options.lanes,
            traits=self.options.loss.traits,
            learned=learned,
            reduced=self.shares is not None,
            masked=self.rows.where is not None,
            in_backward=in_backward,
            chunk_size=self.options.chunk_size,
            kernel_itemsize=kernel.dtype.itemsize,
            bfloat16=float_type(hidden, kernel) == jnp.bfloat16 and not self.options.exact_products,
        )
        return choose(call, CPU), choose(call, ACCELERATOR)

    def walk(self, learned: Learned, plan: Plan) -> Walk[Params, Summary]:
        loss, axis = self.options.loss, self.options.axis
        columns = self.columns.padded(plan.alignment)
        return Walk(loss, self.operands.params, self.rows, columns, axis, learned, plan)

    def unpadded(self, found: Cotangents[Params]) -> Cotangents[Params]:
        by_class = found.head.kernel, found.head.bias
        kernel, bias = Window(-1, self.operands.head.kernel.shape[1], 0).take(by_class)
        return found._replace(head=found.head._replace(kernel=kernel, bias=bias))

    def results(self, summary: Summary) -> tuple[Results, object]:
        found = self.options.loss.value(summary, self.rows.labels, self.operands.params)
        return jax.tree.map(lambda x: masked(x, self.rows.where, 0), found)


def _learned(flags: Operands[Params]) -> Learned:
    hidden, kernel, bias = map(bool, flags.head)
    return Learned(hidden, kernel, bias, params=any(jax.tree.leaves(flags.params)))


def _walk_forward(
    inputs: _Inputs[Params, Summary], learned: Learned, plan: Plan
) -> _Saved[Params, Summary]:
    walk = inputs.walk(learned, plan)
    if plan.form is Form.SUMMARY:
        saved: _Saved[Params, Summary] = _Saved(by_classes.summarize(walk))
    elif plan.form is Form.KEPT:
        summary, slopes = kept.forward(walk)
        saved = _Saved(summary, slopes=slopes)
    else:
        ones = jnp.ones_like(inputs.rows.labels, inputs.operands.dtype)
        g = ones if inputs.shares is None else inputs.shares
        summary, found, unit = by_tokens.gradients(walk, g)
        saved = _Saved(summary, inputs.unpadded(found), unit)
    # Every form gives the same tree.
    no_slopes = Cotangent(None, Factors(None, None, None, None))  # type: ignore[arg-type]
    no_gradients = Cotangents(Gradients(), _nones(inputs.operands.params))
    return _or(saved, _Saved(saved.summary, no_gradients, None, no_slopes))


def _on_each_platform(fun: Callable[[Plan], T], plans: tuple[Plan, Plan], model: Array) -> T:
    """`fun` of the plan that applies. What only the other form saves is zeros, and never read."""
    if plans[0].form is plans[1].form:
        return platform.tuned(fun, *plans)
    traced = {plan: jax.jit(functools.partial(fun, plan), inline=True) for plan in plans}
    shapes = _or(*(each.eval_shape() for each in traced.values()))
    return platform.tuned(lambda plan: _or(traced[plan](), zeros(shapes, model)), *plans)


def _forward(
    operands: Operands[Params],
    shares: Array | None,
    *,
    labels: Array,
    where: Array | None,
    learned: tuple[Operands[Params], bool],
    options: Options[Params, Summary],
) -> tuple[tuple[Results, object], _Saved[Params, Summary]]:
    inputs, wanted = _Inputs(operands, shares, labels, where, options), _learned(learned[0])
    walk = functools.partial(_walk_forward, inputs, wanted)
    saved = _on_each_platform(walk, inputs.plans(wanted), operands.head.hidden)
    results, aux = inputs.results(saved.summary)
    if shares is not None:
        results = Results(safe_mul(shares, results.losses).sum())
    return options.axis.on_first_device((results, aux)), saved


def _backward(
    g: Results,
    saved: _Saved[Params, Summary],
    operands: Operands[Params],
    shares: Array | None,
    *,
    labels: Array,
    where: Array | None,
    learned: tuple[Operands[Params], bool],
    foreseen: bool,
    options: Options[Params, Summary],
) -> tuple[Operands[Params], Array | None]:
    inputs, wanted = _Inputs(operands, shares, labels, where, options), _learned(learned[0])
    losses, (hidden, kernel, _) = inputs.results(saved.summary)[0].losses, operands.head
    if g.losses is None:
        g = g._replace(losses=zeros(losses if shares is None else losses.sum(), losses))
    own = options.axis.on_first_device(g)
    g = options.axis.sum(own)
    dshares = None if shares is None else masked(chain(own.losses, losses), where)
    each = g if shares is None else Results(chain(g.losses, shares))
    each = jax.tree.map(lambda x: masked(x, where), each)

    def walk_back(plan: Plan) -> Cotangents[Params]:
        walk = inputs.walk(wanted, plan)
        if plan.form is Form.GRADIENTS:
            assert saved.unit is not None
            factor = (each if shares is None else g).losses * saved.unit
            return jax.tree.map(lambda x: chain(factor, x), saved.gradients)
        if plan.form is Form.KEPT:
            assert saved.slopes is not None
            return inputs.unpadded(Cotangents(kept.backward(walk, each.losses, saved.slopes)))
        return inputs.unpadded(by_classes.backward(walk, each, saved.summary))

    def finished(plan: Plan) -> Cotangents[Params]:
        head, dparams = walk_back(plan)
        if head.kernel is not None:  # so that every form gives it the same dtype
            head = head._replace(kernel=head.kernel.astype(float_type(kernel)))
        return Cotangents(head, _or(dparams, _nones(operands.params)))

    # The forward pass prepared for the losses alone, and for the gradients that it was told of.
    prepared = foreseen and not jax.tree.leaves(g.others)
    head, dparams = platform.tuned(finished, *inputs.plans(wanted, in_backward=not prepared))
    if head.hidden is not None and hidden.dtype != head.hidden.dtype:
        head = head._replace(hidden=options.axis.balance(head.hidden, kernel))
    return _nones(operands)._replace(head=Head._make(head), params=cast(Params, dparams)), dshares


#: `walked(operands, shares, labels=, where=, options=)` gives each token's `Results`, or with
#: `shares` the weighted sum of their losses, and then the results without a gradient. Of the
#: devices that share the classes, only the first has them.
walked = differentiable(_forward, _backward, has_aux=True, selective=True)
