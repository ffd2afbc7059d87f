"""What jaxops relies on in JAX beyond its stable functions. A new JAX fails here first."""

import gc
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.programs.control_flow import has_own_rule, is_opaque, rebuild, subprograms
from jaxops._src.programs.guard import corrections, neighbourhood, primitives
from jaxops._src.programs.jaxprs import evaluate, rewrite
from tests.helpers import close, mesh

X = jnp.array([1.0, 2.0])


def test_the_less_stable_names_that_the_source_imports():
    text = "".join(file.read_text() for file in Path(jaxops.__file__).parent.rglob("*.py"))
    found = re.findall(
        r"^from jax\.((?:extend|interp|experimental|_src)\S*) import (.*)", text, re.M
    )
    assert {f"{module}.{name}" for module, names in found for name in names.split(", ")} == {
        "extend.core.Literal",
        "extend.core.Primitive",
        "extend.core.jaxpr_as_fun",
        "extend.core.jaxprs_in_params",
        "extend.core.primitives",
        "extend.source_info_util",
        "interpreters.ad",
        "interpreters.batching",
        "interpreters.mlir",
    }


def test_the_names_of_linear_primitives():
    names = {x.name for x in gc.get_objects() if isinstance(x, Primitive)}
    assert {*primitives.LINEAR, *primitives.PRODUCTS, *primitives.STEPS} - names <= {
        "xla_metadata_value"  # which JAX 0.10 lacks
    }


def test_the_names_that_guard_corrects():
    names = {x.name for x in gc.get_objects() if isinstance(x, Primitive)}
    matched = (
        *corrections._FLAT_AT_INFINITY,
        *neighbourhood._MAGNITUDES,
        *neighbourhood._ORDERS,
        *neighbourhood.EQUALITIES,
    )
    assert set(matched) <= names


def test_the_hijax_checkpoint_has_no_rule_of_its_own():
    jax.config.update("jax_remat3", True)
    try:
        (eqn,) = jax.make_jaxpr(jax.checkpoint(jnp.sin))(X).eqns
    finally:
        jax.config.update("jax_remat3", False)
    assert eqn.primitive.name == "call_hi_primitive"
    assert not has_own_rule(eqn)


def test_a_backward_pass_is_named_in_its_scopes():
    eqns = jax.make_jaxpr(jax.grad(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)))))(1.0).eqns
    assert "transpose(" in str(eqns[-1].source_info.name_stack)
    repeated = subprograms(eqns[-1])[0].jaxpr.eqns[0]
    assert "rematted_computation" in str(repeated.source_info.name_stack)


def _one_lane(x):
    return lax.while_loop(lambda y: y < 5 * x, lambda y: y + x * x, x)


CONTROL_FLOW = {
    "jit": jax.jit(lambda x: x * X),
    "checkpoint": jax.checkpoint(lambda x: x * X),
    "custom_jvp": jax.nn.relu,
    "scan": lambda x: lax.scan(lambda c, row: (c * x + row, c), x, x, reverse=True),
    "while": jax.vmap(_one_lane),
    "cond": lambda x: lax.cond(x[0] > 0, lambda: x * X, lambda: -x),
    "solve": lambda x: lax.custom_linear_solve(lambda v: v * x, x + 1, lambda _, b: b / x),
    "shard_map": lambda x: jax.shard_map(
        jnp.sin, mesh=mesh(i=2), in_specs=P("i"), out_specs=P("i")
    )(x),
}


@pytest.mark.parametrize("fun", CONTROL_FLOW.values(), ids=CONTROL_FLOW)
def test_control_flow_is_rebuilt_with_an_array_beside_each_value(fun):
    rebuilt = []

    def run(sub, _, inputs):
        results = rewrite(sub.jaxpr, rule, inputs, lambda x: (x, x))
        return [results[0][0]] if sub.is_condition else results

    def rule(eqn, operands):
        if subprograms(eqn):
            rebuilt.append(eqn)
            return rebuild(eqn, run, operands)
        assert not is_opaque(eqn)
        return list(
            zip(*(evaluate(eqn, *each) for each in zip(*operands, strict=True)), strict=True)
        )

    program = jax.make_jaxpr(fun)(X)
    found = jax.jit(lambda x: rewrite(program, rule, [(x, x)], lambda x: (x, x)))(X)
    close(tuple(found), tuple((y, y) for y in jax.tree.leaves(fun(X))))
    assert rebuilt
