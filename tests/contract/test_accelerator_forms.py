"""The contract holds in the forms that a fused loss mostly takes on a GPU or TPU.

One pass, saved derivatives and narrow products need bfloat16 and the default matmul precision.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.race import relative_error
from jaxops._src.fused_losses.engine import plan
from jaxops._src.fused_losses.engine.plan import Strategy
from tests.contract import test_values
from tests.helpers import close, equal, f64, inf, mesh, nan, pull, run, run_in_float64
from tests.table import ACCELERATOR_ROWS

pytestmark = pytest.mark.usefixtures("quick_compile")

#: Large enough for the promised error, which is an average over roundings.
SIZES = {"b": 96, "f": 64, "m": 16, "n": 24, "v": 200}
#: The form of each row, and whether it reads the logits once.
PLANS = {
    "linear_cross_entropy-kept": (Strategy.SAVE_DERIVATIVES, True),
    "linear_cross_entropy-kept_per_token": (Strategy.SAVE_DERIVATIVES, True),
    "linear_cross_entropy-many_tokens": (Strategy.SAVE_GRADIENTS, True),
    "linear_cross_entropy-frozen": (Strategy.SAVE_GRADIENTS, True),
    "linear_token_stats-bfloat16": (Strategy.SAVE_DERIVATIVES, True),
    "linear_distillation_loss-bfloat16": (Strategy.SAVE_GRADIENTS, False),
    "linear_loss-kept": (Strategy.SAVE_DERIVATIVES, False),
    "softmax_contrastive_loss-bfloat16": (Strategy.RECOMPUTE_LOGITS, False),
    "sigmoid_contrastive_loss-bfloat16": (Strategy.SAVE_GRADIENTS, False),
}


def _inputs(op, seed=0):
    """With logits of an ordinary size."""
    args = op.inputs(seed=seed, **SIZES)
    return {k: x / 16 if k in ("kernel", "teacher_kernel", "b") else x for k, x in args.items()}


def _assert_accurate(found, exact, of_kernel=3e-3):
    close(found[0], exact[0], 2e-5, 2e-5)
    for name, right in exact[1].items():
        if np.any(right):
            bound = of_kernel if name in ("kernel", "b") else 3e-3  # `b` is that of pairs
            assert relative_error([found[1][name]], [right]) < bound, name
        else:
            equal(found[1][name], right)


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.default_matmul_precision(None):
        yield


def _each(condition=lambda op: True):
    rows = list(filter(condition, ACCELERATOR_ROWS))
    return pytest.mark.parametrize("op", rows, ids=lambda op: op.id)


@pytest.mark.usefixtures("plain_forms")
class TestAcceleratorForms:
    @_each()
    def test_the_form_is_reached_and_accurate(self, op, monkeypatch):
        plans, choose = set(), plan.choose

        def noted(call):
            if call.bfloat16_cotangent:
                plans.add((choose(call).strategy, call.loss.scales_rows))
            return choose(call)

        monkeypatch.setattr(plan, "choose", noted)
        _assert_accurate(run(op, _inputs(op)), run_in_float64(op.stock, _inputs(op)))
        assert PLANS[op.id] in plans

    @_each()
    @pytest.mark.full
    def test_the_edges(self, op, rng):
        test_values.test_finite_input_gives_no_nan(op, rng)
        test_values.test_a_zero_cotangent_gives_a_zero_gradient(op)
        args = op.inputs()
        args[op.data][0, 0] = nan
        y, grads = op.step(args)
        assert np.isnan(y).any()
        assert np.isnan(grads[op.data][0]).all()

    @_each(lambda op: op.mask)
    @pytest.mark.full
    def test_masked_tokens_might_as_well_be_absent(self, op):
        args, kept = _inputs(op), SIZES["b"] - 10

        def without(args):
            y = op.stock({k: x[:kept] if "b" in op.axes(k) else x for k, x in args.items()})
            return jnp.pad(y, (0, 10)) if op.out else y

        expected = run_in_float64(without, args)
        step = jax.jit(lambda args, where: pull(lambda args: op(args, where=where), args))
        for poison in (1.0, nan, inf):
            for name in (name for name in args if "b" in op.axes(name)):
                args[name][kept:] = poison
            _assert_accurate(step(args, np.arange(SIZES["b"]) < kept), expected)

    @_each(lambda op: "contrastive" not in op.name)
    @pytest.mark.full
    def test_vmap_around_a_scan_of_a_checkpoint(self, op):
        def composed(fun):
            def looped(args):
                step = jax.checkpoint(lambda carry, _: (carry, fun(carry)))
                return jax.lax.scan(step, args, length=1)[1][0]

            return jax.vmap(looped)

        stacked = jax.tree.map(lambda *x: np.stack(x), _inputs(op), _inputs(op, 1))
        _assert_accurate(run(composed(op), stacked), run_in_float64(composed(op.stock), stacked))

    @_each(lambda op: op.name in ("linear_cross_entropy", "linear_loss"))
    @pytest.mark.full
    def test_forward_mode_and_second_derivatives(self, op):
        args, direction = _inputs(op), _inputs(op, 1)

        def tangents(fun, args, direction):
            tangent = jax.jvp(jaxops.forward_mode(fun), (args,), (direction,))[1]
            curvature = jax.jvp(lambda args: pull(fun, args)[1][op.data], (args,), (direction,))[1]
            return tangent, curvature

        found = jax.jit(tangents, static_argnums=0)(op, args, direction)
        with jax.enable_x64(True):
            wide = jax.tree.map(f64, (args, direction))
            exact = list(map(f64, jax.jit(tangents, static_argnums=0)(op.stock, *wide)))
        assert relative_error(found, exact) < float(jnp.finfo(jnp.bfloat16).eps)

    @_each(lambda op: op.variant != "kept_per_token")
    @pytest.mark.full
    def test_a_sharded_batch(self, op):
        """Each device rounds its share of the kernel's gradient, so the contract allows 4e-3."""
        devices = mesh("Explicit", data=2)
        specs = {k: P(*("data" if axis == "b" else None for axis in op.axes(k))) for k in op.args}
        ours, stock = (jax.jit(partial(pull, fun)) for fun in (op, op.stock))
        # The first batch has less room, so that one more rounding would show.
        rounds_more = op.id in ("linear_cross_entropy-many_tokens", "linear_loss-kept")
        for seed, bound in enumerate([3.5e-3 if rounds_more else 3e-3, *[4e-3] * 11]):
            args = _inputs(op, seed)
            with jax.set_mesh(devices):
                found = ours(jax.device_put(args, specs))
            with jax.enable_x64(True):
                exact = jax.tree.map(np.asarray, stock(jax.tree.map(f64, args)))
            _assert_accurate(found, exact, bound)
