"""Every op is accurate, finite and lean, and its masks hold."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import (
    by_default,
    close,
    equal,
    f64,
    for_each,
    for_each_group,
    in_one_program,
    inf,
    naming,
    nan,
    pull,
    run,
    temporaries,
)
from tests.table import FRAMES, NOT_DIFFERENTIABLE, OPS, SIZES, shape, with_gradients

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_every_export_has_a_row():
    assert {op.name for op in OPS} | NOT_DIFFERENTIABLE == set(jaxops.__all__)


def test_every_frame_has_its_row():
    assert {op.id for op in OPS if op.leads} == set(FRAMES.values())


@for_each()
def test_the_row_names_the_mask(op):
    takes_where = "where" in inspect.signature(getattr(jaxops, op.name)).parameters
    # The mask of a contrastive loss also changes the other pairs' losses, and has its own tests.
    assert takes_where == (op.mask is not None or "contrastive" in op.name)


@pytest.mark.full
@for_each()
def test_is_a_custom_vjp_in_pure_jax(op):
    assert ("custom_vjp" in str(jax.make_jaxpr(op)(op.inputs()))) == op.has_rule
    assert "callback" not in str(jax.make_jaxpr(lambda args: pull(op, args))(op.inputs()))


@for_each()
def test_float64_matches_the_reference(op, x64):
    y, grads = op.step(op.inputs(np.float64))
    close((y, grads), op.expected, 1e-11, 1e-12)
    assert {y.dtype, *(g.dtype for g in grads.values())} == {np.dtype(np.float64)}


@pytest.mark.full
@for_each()
def test_the_gradient_is_linear_in_the_cotangent(op, x64, rng):
    def gradients(g):
        return jax.tree.map(f64, op.step(op.inputs(np.float64), g)[1])

    g, h = (rng.integers(-16, 16, (2, *shape(op.out))) + 0.5) / 8  # float32 holds each mixture
    of_g, of_h = gradients(g), gradients(h)
    for a, b in ((-3, 1), (2.0**20, 0), (0, 2.0**-20)):
        expected = {name: a * of_g[name] + b * of_h[name] for name in op.args}
        close(gradients(a * g + b * h), expected, 1e-10, 1e-12 * max(abs(a), b))


@pytest.mark.full
@for_each_group()
@by_default(lambda ops, half: half == jnp.bfloat16 or ops[0].leads or not ops[0].has_loops)
def test_half_precision_is_rounded_once(ops, half):
    rounding = float(jnp.finfo(half).eps) / 2 + 1e-5
    for op, (y, grads) in in_one_program(pull, ops, lambda op: op.inputs(half)).items():
        with naming(op):
            assert y.dtype == (np.float32 if op.wide else half)
            assert {g.dtype for g in grads.values()} == {np.dtype(half)}
            close(y, op.expected[0], 2e-5 if op.wide else rounding, 1e-5)
            close(grads, op.expected[1], rounding, 2e-5)


@for_each(lambda op: not op.wide)
def test_float32_parameters_do_not_widen_the_data(op):
    operands = {op.data, "b", "up", "y"}
    args = {k: x.astype(jnp.bfloat16) if k in operands else x for k, x in op.inputs().items()}
    y, grads = jax.eval_shape(lambda args: pull(op, args), args)
    assert y.dtype == jnp.bfloat16
    assert {k: g.dtype for k, g in grads.items()} == {k: x.dtype for k, x in args.items()}


def _extremes(op, rng):
    """Arguments whose batched entries are zero, tiny, huge, or a mix of all."""
    levels = [0, 2e-38, 1e-25, 1e-10, 1, 100, 1e10, op.largest]
    for level in [*levels, *[None] * 12]:
        args = op.inputs()
        for name in (name for name in args if "b" in op.axes(name)):
            size = rng.choice(levels, args[name].shape) if level is None else level
            if op.domain(name) == "real":
                args[name] = np.float32(size * rng.choice([-1, 1], args[name].shape))
            elif op.domain(name) in ("positive", "negative"):
                args[name] = np.float32(size * np.sign(args[name]))
            elif op.domain(name) == "unit":
                args[name] = np.float32(rng.choice([0, 2e-38, 0.5, 1 - 6e-8, 1], args[name].shape))
        yield args


@pytest.mark.full
@for_each()
def test_finite_input_gives_no_nan(op, rng):
    for args in _extremes(op, rng):
        y, grads = op.step(args)
        assert not np.isnan(y).any(), args
        # A shared parameter sums the batch, where overflows of both signs may meet.
        summed_safely = max(np.abs(x).max() for x in args.values()) <= 1e10
        for name, grad in grads.items():
            if "b" in op.axes(name) or summed_safely:
                assert not np.isnan(grad).any(), (name, args)


def _replace_first(args, name, value):
    x = args[name].copy()
    x.flat[0] = value
    return {**args, name: x}


@pytest.mark.full
@for_each()
def test_nan_reaches_all_that_depends_on_it(op, x64):
    def compute(args):
        return jax.tree.leaves(op.step(args))

    def reference(args):
        return jax.tree.leaves(op.stock_step(args))

    args, reached = op.inputs(np.float64), 0
    for name in args:
        probes = {"real": (-5.0, 5.0), "around_one": (0.8, 1.2)}.get(op.domain(name), (0.2, 0.8))
        low, high = (reference(_replace_first(args, name, probe)) for probe in probes)
        for found, a, b in zip(compute(_replace_first(args, name, nan)), low, high, strict=True):
            depends = np.abs(f64(a) - f64(b)) > 1e-9
            assert np.isnan(f64(found)[depends]).all(), name
            reached += depends.sum()
    assert reached


def _along(axes, axis, index):
    return tuple(index if each == axis else slice(None) for each in axes)


def _mask(op, keep):
    axes = "".join(sorted(op.mask))
    return np.broadcast_to(keep.reshape([-1 if a == op.mask[-1] else 1 for a in axes]), shape(axes))


@pytest.mark.full
@for_each(lambda op: op.mask)
def test_masked_entries_might_as_well_be_absent(op):
    axis, args = op.mask[-1], op.inputs()
    keep = np.arange(SIZES[axis]) < SIZES[axis] - 1
    kept, dropped = slice(None, -1), slice(-1, None)

    def without(args):
        y = op.stock({k: x[_along(op.axes(k), axis, kept)] for k, x in args.items()})
        padding = [(0, int(each == axis)) for each in op.out]
        return jnp.pad(y, padding, constant_values=op.fill) if axis in op.out else y

    expected = run(without, args)
    compute = jax.jit(lambda args, where: pull(lambda args: op(args, where=where), args))
    for poison in (1.0, nan, inf, -inf):
        poisoned = {k: x.copy() for k, x in args.items()}
        for name in (name for name in args if set(op.mask) <= set(op.axes(name))):
            poisoned[name][_along(op.axes(name), axis, dropped)] = poison
        close(compute(poisoned, _mask(op, keep)), expected, 1e-4, 2e-5)

        y, grads = compute(poisoned, _mask(op, np.zeros_like(keep)))
        equal(y, np.full(y.shape, op.fill))
        equal(grads, jax.tree.map(np.zeros_like, args))


def _has_a_plain_mean(op):
    reduces = "reduction" in inspect.signature(getattr(jaxops, op.name)).parameters
    return reduces and op.mask and op.out and op.id != "softmax_cross_entropy-options"


@pytest.mark.full
@for_each(_has_a_plain_mean)
def test_sum_and_mean_count_the_selected_losses(op):
    where = _mask(op, np.arange(SIZES[op.mask[-1]]) % 2 == 0)

    @jax.jit
    def reduce(args, where):
        return tuple(op(args, where=where, reduction=kind) for kind in ("sum", "mean"))

    selected = op.expected[0][where]
    close(reduce(op.inputs(), where), (selected.sum(), selected.mean()))
    equal(reduce(op.inputs(), np.zeros_like(where)), (0.0, 0.0))


@pytest.mark.full
@for_each()
def test_a_zero_cotangent_gives_a_zero_gradient(op):
    step = op.step if op.guarded else with_gradients(jaxops.guard(op), op.out)
    batched = [name for name in op.args if "b" in op.axes(name)]
    for name, edge in itertools.product(batched, (0, -1, inf, -inf, nan)):
        args = op.inputs()
        args[name][0] = edge
        equal(step(args, 0)[1], jax.tree.map(np.zeros_like, args))


@pytest.mark.full
@for_each(lambda op: op.guarded and op.out[:1] == "b" and op.name != "softmax_contrastive_loss")
def test_an_unused_example_cannot_spoil_the_others(op):
    args, used = op.inputs(), np.ones(shape(op.out))
    used[0] = 0
    expected = op.step(args, used)[1]
    args[op.data] = np.concatenate([np.full_like(args[op.data][:1], nan), args[op.data][1:]])
    close(op.step(args, used)[1], expected, 1e-4, 1e-5)


def _size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytest.mark.full
@for_each()
def test_the_backward_keeps_only_inputs_output_and_row_statistics(op):
    sizes = {**dict.fromkeys(SIZES, 512), "m": 256}
    args = op.inputs(jnp.bfloat16, **sizes)
    y, vjp = jax.eval_shape(lambda args: jax.vjp(op, args), args)
    statistics = 24 * 4 * 512
    gradients = 2 * _size(args) if op.options.get("reduction") == "mean" else 0  # in float32
    assert _size(vjp) <= _size(args) + _size(y) + statistics + gradients
    large = [x for x in jax.tree.leaves(vjp) if x.size >= 512 * 256]
    assert gradients or all(x.dtype == jnp.bfloat16 for x in large)


@pytest.mark.full
@for_each(lambda op: op.elementwise)
def test_a_sum_after_an_elementwise_op_takes_no_copy_of_each_step(op):
    args = op.inputs(b=1024, f=1024)

    def loss(x, args):
        return op({**args, op.data: x}).sum()

    x = args[op.data]
    assert temporaries(jax.value_and_grad(loss), x, args) < 2 * x.nbytes
