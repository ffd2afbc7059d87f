"""What jaxops relies on in JAX beyond its stable functions. A new JAX fails here first."""

import ast
import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.debugging import blame, causes, lineage, thresholds
from jaxops._src.guard import corrections, masks, neighbourhood
from jaxops._src.jaxprs import one_device, primitives
from jaxops._src.jaxprs.control_flow import has_own_rule, is_opaque, rebuild, subprograms
from jaxops._src.jaxprs.rewriting import evaluate, rewrite
from tests.helpers import close, mesh

X = jnp.array([1.0, 2.0])


def test_the_less_stable_names_that_the_source_imports():
    files = Path(jaxops.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    unstable = ("jax.extend", "jax.interpreters", "jax.experimental", "jax._src")
    assert {name.removeprefix("jax.") for name in names if name.startswith(unstable)} == {
        "experimental.checkify",  # only inside one function
        "extend.core.ClosedJaxpr",
        "extend.core.Jaxpr",
        "extend.core.JaxprEqn",
        "extend.core.Literal",
        "extend.core.Primitive",
        "extend.core.Var",
        "extend.core.jaxpr_as_fun",
        "extend.core.jaxprs_in_params",
        "extend.core.primitives",
        "extend.random.threefry2x32_p",
        "extend.source_info_util",
        "interpreters.ad",
        "interpreters.batching",
        "interpreters.mlir",
    }


#: The primitives that only some versions have: the first version with them, and the first without.
VERSIONS = {
    "log2 one_minus_square relayout": ((0, 11), None),
    """acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2p1 polynomial random_gamma_grad
    random_poisson raw_bits reduced_vary_cast sinpi tanpi vary_unreduced_cast""": ((0, 12), None),
    "xla_metadata_value": ((0, 12, 2), None),
    "reduced_vary_cast_p vary_unreduced_cast_p": ((0,), (0, 12)),
}


def test_the_table_names_each_primitive_once():
    names = [name for row in primitives._ROWS for name in row[0].split()]
    assert len(names) == len(set(names))


def test_jax_has_every_primitive_of_the_table():
    existing = {x.name for x in gc.get_objects() if isinstance(x, Primitive)}
    absent = {
        name
        for names, (first, end) in VERSIONS.items()
        for name in names.split()
        if jax.__version_info__ < first or (end and jax.__version_info__ >= end)
    }
    assert primitives._TABLE.keys() - existing <= absent


def test_the_table_has_every_primitive_that_gets_special_code():
    special = {
        *primitives.PRODUCTS,
        *one_device.COLLECTIVES,
        *masks.SPREADING,
        *corrections._FLAT_AT_INFINITY,
        *neighbourhood._MAGNITUDES,
        *neighbourhood.EQUALITIES,
        *blame._KEEPING,
        *causes._BY_ZERO,
        *causes._POLES,
        *lineage._FUNCTIONS,
        *thresholds._POLES,
    }
    assert special <= primitives._TABLE.keys()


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


def _one_element(x):
    return lax.while_loop(lambda y: y < 5 * x, lambda y: y + x * x, x)


CONTROL_FLOW = {
    "jit": jax.jit(lambda x: x * X),
    "checkpoint": jax.checkpoint(lambda x: x * X),
    "custom_jvp": jax.nn.relu,
    "scan": lambda x: lax.scan(lambda c, row: (c * x + row, c), x, x, reverse=True),
    "while": jax.vmap(_one_element),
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
