"""The backward rule of a chunked loss on one device, which follows the plan for its platform."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import chain, differentiable
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.ops.chunked.engine import by_classes, by_tokens, kept
from jaxops._src.ops.chunked.engine.devices import ClassAxis
from jaxops._src.ops.chunked.engine.loops import Window, zeros
from jaxops._src.ops.chunked.engine.loss import (
    ChunkLoss,
    Head,
    Operands,
    Params,
    Results,
    Summary,
    TracedLoss,
)
from jaxops._src.ops.chunked.engine.plan import ACCELERATOR, CPU, Call, Form, Plan, choose
from jaxops._src.ops.chunked.engine.tile import (
    Columns,
    Cotangent,
    Factors,
    Gradients,
    Learned,
    Rows,
    constant_outside,
    zero_rows,
)
from jaxops._src.ops.chunked.engine.walk import Cotangents, Walk

T = TypeVar("T")
_NOTHING = Learned(hidden=False, kernel=False, bias=False, params=False)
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
    """Whether the mask is worth sorting the tokens by."""

    def differentiating(self, flags: Operands[Any]) -> "Options[Params, Summary]":
        """With a loss that knows which operands get a gradient, if it needs to."""
        if not isinstance(self.loss, TracedLoss):
            return self
        loss = self.loss.differentiating(any(flags.head), flags.params, flags.per_token)
        return dataclasses.replace(self, loss=loss)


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


class Inputs(Generic[Params, Summary]):
    """The arguments of the rule, sorted by the axis along which a walk slices them."""

    def __init__(
        self,
        operands: Operands[Params],
        shares: Array | None,
        labels: Array,
        where: Array | None,
        options: Options[Params, Summary],
    ) -> None:
        self.operands, self.shares, self.options = operands, shares, options
        hidden, kernel, bias = operands.head
        # Stopped outside the rule, the kernel would be a new residual, which a `scan` stacks.
        fixed_hidden, fixed_kernel, fixed_bias = lax.stop_gradient(operands.fixed) or [None] * 3
        classes = options.axis.classes(operands.width)
        own = None if options.num_classes is None else classes < options.num_classes
        self.rows = Rows(hidden, fixed_hidden, labels, where, operands.per_token, None)
        self.columns = Columns(
            kernel, bias, fixed_kernel, fixed_bias, operands.per_class, classes, own
        )

    def plans(self, learned: Learned = _NOTHING, *, in_backward: bool = False) -> tuple[Plan, Plan]:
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
            masked=self.rows.where is not None and self.options.skips,
            in_backward=in_backward,
            chunk_size=self.options.chunk_size,
            kernel_itemsize=kernel.dtype.itemsize,
            bfloat16=float_type(hidden, kernel) == jnp.bfloat16
            and self.options.precision in _COARSE,
        )
        return choose(call, CPU), choose(call, ACCELERATOR)

    def walk(self, learned: Learned, plan: Plan) -> Walk[Params, Summary]:
        """The walk that follows a plan."""
        loss, axis, padded = self.options.loss, self.options.axis, bool(self.options.num_classes)
        columns = self.columns.padded(plan.alignment)
        return Walk(loss, self.operands.params, self.rows, columns, axis, learned, plan, padded)

    def unpadded(self, found: Cotangents[Params]) -> Cotangents[Params]:
        """The gradients, without the columns that a plan added."""
        by_class = found.head.kernel, found.head.bias
        kernel, bias = Window(-1, self.operands.head.kernel.shape[1], 0).take(by_class)
        return found._replace(head=found.head._replace(kernel=kernel, bias=bias))

    def results(self, summary: Summary) -> tuple[Results, object]:
        """The results of each token, with and without a gradient."""
        found = self.options.loss.value(summary, self.rows.labels, self.operands.params)
        return zero_rows(found, self.rows.where)


def _learned(flags: Operands[Params]) -> Learned:
    hidden, kernel, bias = map(bool, flags.head)
    return Learned(hidden, kernel, bias, any(jax.tree.leaves(flags.params)), any(flags.per_token))


def _walk_forward(
    inputs: Inputs[Params, Summary], learned: Learned, plan: Plan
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
    no_gradients = Cotangents(Gradients(), *_nones((walk.params, walk.rows.per_token)))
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
    options = options.differentiating(learned[0])
    inputs, wanted = Inputs(operands, shares, labels, where, options), _learned(learned[0])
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
    options = options.differentiating(learned[0])
    inputs, wanted = Inputs(operands, shares, labels, where, options), _learned(learned[0])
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
        head, dparams, drows = walk_back(plan)
        if head.kernel is not None:  # so that every form gives it the same dtype
            head = head._replace(kernel=head.kernel.astype(float_type(kernel)))
        none = _nones(operands)
        return Cotangents(head, _or(dparams, none.params), _or(drows, none.per_token))

    # The forward pass prepared for the losses alone, and for the gradients that it was told of.
    prepared = foreseen and not jax.tree.leaves(g.others)
    afresh = inputs.plans(wanted, in_backward=True)
    pairs = zip(inputs.plans(wanted) if prepared else afresh, afresh, strict=True)
    plans = [new if old.form is Form.SUMMARY else old for old, new in pairs]
    head, dparams, drows = platform.tuned(finished, *plans)
    if head.hidden is not None and hidden.dtype != head.hidden.dtype:
        head = head._replace(hidden=options.axis.balance(head.hidden, kernel))
    if options.num_classes:  # forward mode transposes this rule, and the padding may have tangents
        fixed = functools.partial(constant_outside, where=inputs.columns.counted)
        head = Gradients(head.hidden, *jax.tree.map(fixed, (head.kernel, head.bias)))
    found = {"head": Head._make(head), "params": dparams, "per_token": drows}
    return _nones(operands)._replace(**cast(Any, found)), dshares


def _at_its_precision(fun: Callable[..., T]) -> Callable[..., T]:
    def call(*args: Any, options: Options[Any, Any], **keywords: Any) -> T:
        precision = options.precision or jax.config.jax_default_matmul_precision
        with jax.default_matmul_precision(precision):
            return fun(*args, options=options, **keywords)

    return call


#: `walked(operands, shares, labels=, where=, options=)` gives each token's `Results`, or with
#: `shares` the weighted sum of their losses, and then the results without a gradient. Of the
#: devices that share the classes, only the first has them.
walked = differentiable(
    _at_its_precision(_forward), _at_its_precision(_backward), has_aux=True, selective=True
)
