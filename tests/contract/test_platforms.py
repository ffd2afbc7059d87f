"""What is tuned for the CPU stays there, and the forms that accelerators get are right too."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.contract import test_values
from tests.helpers import by_default, close, for_each, for_each_group, pull
from tests.table import ACCELERATOR_ROWS, OPS

CPU_TUNING = ("optimization_barrier", "e8m23", "0.0013926")  # reread, seal, and a term of the exp


def _lowered(fun, args, platform):
    return jax.jit(partial(pull, fun)).trace(args).lower(lowering_platforms=(platform,))


def _branches(module):
    """How many choices a program makes at run time, as opposed to those among constants."""
    found = []

    def is_constant(value):
        name = getattr(value.owner, "name", None)
        if name in ("stablehlo.convert", "stablehlo.and"):
            return all(map(is_constant, value.owner.operands))
        return name == "stablehlo.constant"

    def visit(operation):
        if operation.name == "stablehlo.case" and len(operation.regions) > 1:
            found.append(not is_constant(operation.operands[0]))
        for region in operation.regions:
            for block in region:
                for inner in block:
                    visit(inner.operation)

    visit(module.operation)
    return sum(found)


@pytest.mark.full
@pytest.mark.parametrize("op", OPS + ACCELERATOR_ROWS, ids=lambda op: op.id)
def test_accelerators_get_no_cpu_tuning(op):
    """Only the one pass of the cross entropy has barriers there, and a branch to repeat a chunk."""
    with jax.default_matmul_precision(None):
        traced = jax.jit(partial(pull, op)).trace(op.inputs(jnp.bfloat16))
        programs = [traced.lower(lowering_platforms=(name,)) for name in ("cuda", "tpu")]
    one_pass = op in ACCELERATOR_ROWS and op.labels
    for lowered in programs:
        text = lowered.as_text()
        assert [name for name in CPU_TUNING if name in text] == ["optimization_barrier"] * one_pass
        repairs = one_pass or op.name == "cdist"  # which computes close pairs again
        assert repairs or _branches(lowered.compiler_ir()) == 0


def test_the_cpu_does_get_it():
    lowered = _lowered(lambda x: jaxops.l2_norm(jaxops.sigmoid(x)), np.ones(3, np.float32), "cpu")
    assert all(name in lowered.as_text() for name in CPU_TUNING)
    assert _branches(lowered.compiler_ir()) == 1


@pytest.mark.full
@for_each()
@by_default(lambda op: not op.is_a_costly_variant)
def test_profiles_name_the_op_in_both_passes(op):
    text = _lowered(op, op.inputs(), "cpu").as_text(debug_info=True)
    assert f"jvp(jaxops.{op.name})" in text
    assert re.search(rf"transpose\(jvp\(jaxops.{op.name}\)\)", text)


@pytest.mark.full
@pytest.mark.usefixtures("plain_forms", "quick_compile")
class TestPlainForms:
    @for_each()
    def test_values_and_gradients(self, op):
        close(op.step(op.inputs()), op.expected, 1e-4, 2e-5)

    @for_each_group(default=lambda op: not op.chunked)  # `test_accelerator_forms` has those
    @by_default(lambda half: half == jnp.bfloat16)
    def test_half_precision(self, ops, half):
        test_values.test_half_precision_is_rounded_once(ops, half)

    @for_each(lambda op: op.mask)
    @by_default(lambda op: not op.follows)
    def test_masks(self, op):
        test_values.test_masked_entries_might_as_well_be_absent(op)

    test_no_nan = staticmethod(test_values.test_finite_input_gives_no_nan)
    test_zero_cotangents = staticmethod(test_values.test_a_zero_cotangent_gives_a_zero_gradient)

    def test_lengths_are_rescaled(self):
        x = np.float32([[3e-30, 0, 4e-30], [3, 0, 4], [3e30, 0, 4e30]])
        assert "optimization_barrier" not in jax.jit(jaxops.normalize).lower(x).as_text()
        close(jaxops.normalize(x), np.tile([0.6, 0, 0.8], (3, 1)))
        close(jax.jit(lambda: jaxops.l2_norm(jnp.zeros(3)))(), 0)
