"""`find_nan` names the line that is marked `# here` in each test."""

import inspect
import linecache
import sys
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.guard.transform import is_guarded
from jaxops.debug import find_nan
from tests.helpers import close, hijax_op, inf, mesh, nan

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest]

X = jnp.array([4.0, -1.0, 0.0])


def _found(fun, *args, backward=False, says=""):
    finding = find_nan(fun, *args)
    assert finding.filename == __file__
    assert linecache.getline(__file__, finding.line).endswith("# here\n"), finding
    assert finding.line > inspect.currentframe().f_back.f_code.co_firstlineno
    assert finding.backward == backward, finding
    assert says in str(finding)
    return finding


def test_a_norm_at_zero_inside_a_scan():
    def loss(rows):
        def step(total, row):
            total += jnp.linalg.norm(row + 1)
            return total + jnp.linalg.norm(row), None  # here

        return lax.scan(step, 0.0, rows)[0]

    rows = jnp.ones((4, 2)).at[2].set(0)
    finding = _found(jax.jit(jax.grad(loss)), rows, backward=True, says="jaxops.l2_norm")
    assert (finding.iteration, finding.operands) == (2, (0.5, 0))
    assert "backward pass, iteration 2" in str(finding)
    assert find_nan(loss, rows) is None


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize(("f", "x"), [(jnp.sqrt, -1.0), (jnp.sqrt, 0.0), (jnp.log, 0.0)])
def test_the_where_trap(wrap, f, x):
    def loss(x):
        y = f(x)  # here
        return jnp.where(x > 0, y, 0).sum()

    x = jnp.array([4.0, x])
    _found(jax.value_and_grad(wrap(loss)), x, backward=True, says=f"jaxops.{f.__name__}")
    assert find_nan(loss, x) is None


def test_arccos_at_one():
    def angle(x):
        return jnp.arccos(x)  # here

    _found(jax.vmap(jax.grad(angle)), jnp.array([0.5, 1.0]), backward=True, says="jaxops.angle")


def test_an_overflow_is_named_for_the_nan_that_it_makes():
    def unit(x):
        square = x * x  # here
        return square / square.sum()

    finding = _found(unit, jnp.float16([1, 300]), says="overflow of float16: mul(300, 300) = inf")
    assert (finding.primitive, finding.index, finding.iteration) == ("mul", (1,), None)


def test_an_overflow_that_spoils_only_the_gradient():
    def sigmoid(x):
        e = jnp.exp(-x)  # here
        return 1 / (1 + e)

    _found(jax.grad(sigmoid), -200.0, backward=True, says="jaxops.sigmoid")


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_attention_row(additive):
    def attend(scores, mask):
        scores = scores + mask if additive else jnp.where(mask, scores, -jnp.inf)
        return jax.nn.softmax(scores) @ jnp.ones(3)  # here

    def masks(k):
        mask = np.tri(3, k=k, dtype=bool)
        return np.where(mask, 0, -inf) if additive else mask

    assert find_nan(attend, jnp.ones((3, 3)), masks(0)) is None
    assert "jaxops.softmax" in _found(attend, jnp.ones((3, 3)), masks(-1), says="whole row").cure


def test_a_standard_deviation_of_constants():
    def spread(x):
        return jnp.std(x)  # here

    _found(jax.grad(spread), jnp.ones(4), backward=True, says="jaxops.std")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_nan_in_the_loss_is_forward_though_grad_drops_the_loss(wrap):
    def loss(x):
        y = jnp.sqrt(x)  # here
        return y.sum()

    assert _found(jax.grad(wrap(loss)), X[:2]).operands == (-1,)


def test_only_what_reaches_the_output_is_blamed():
    def f(x):
        harmless = jnp.nan_to_num(jnp.log(x)).min()
        first = jnp.sqrt(x)
        second = jnp.arcsin(x)  # here
        both = jnp.concatenate([first, second])[:, None] * jnp.ones(2)
        return both[3:4].sum(), harmless

    _found(f, X)


def test_a_new_nan_beside_a_harmless_one_in_the_same_array():
    def f(x):
        y = jnp.sqrt(x) - 1
        z = jnp.log(y)  # here
        return z[2]

    assert _found(f, X).index == (2,)


def test_an_input_is_named():
    finding = find_nan(lambda p, x: (p["w"] * jnp.log(x)).sum(), {"w": np.float32([1, nan, 1])}, X)
    assert finding.primitive == "input"
    assert "`args[0]['w']` already holds NaN at index (1,)" in str(finding)
    assert find_nan(lambda x: x[0], np.float32([1, nan])) is None


def test_loops_and_branches():
    def f(x):
        def halve(carry):
            def risky(x):
                return jnp.log(x)  # here

            x, total = carry
            return x - 1, total + lax.cond(x < 2, risky, jnp.sin, x)

        def outer(x, _):
            return x - 0.5, lax.while_loop(lambda c: c[0] > -0.25, halve, (x, 0.0))[1]

        return lax.scan(outer, x, length=2, reverse=True)[1]

    assert _found(f, 3.5).iterations == (0, 3)
    assert _found(jax.vmap(f), jnp.array([0.75, 3.5])).iterations == (0, 3)


def test_custom_rules():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)  # here

    root.defjvps(lambda t, y, x: t / (2 * y))
    _found(root, -1.0)

    def f(x):
        return jaxops.sqrt(x)  # here

    _found(f, -1.0)
    _found(jax.grad(f), 0.0, backward=True)


def test_an_index_out_of_range():
    def loss(x, labels):
        return jaxops.softmax_cross_entropy(x, labels)  # here

    def take(x, i):
        return jnp.take(x, i)  # here

    _found(loss, jnp.ones((2, 3)), jnp.array([0, 3]), says="label or id out of range")
    _found(take, X, jnp.array(3), says="index is out of range")


def test_a_training_step_with_a_model_a_key_and_donation():
    model = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    optimizer = optax.adam(0.1)

    @eqx.filter_jit(donate="all")
    def step(model, state, x, key):
        def loss(model):
            y = model(x + 0 * jax.random.normal(key))
            return optax.cosine_similarity(y, y - y)  # here

        updates, state = optimizer.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    x, state = jnp.ones(2), optimizer.init(eqx.filter(model, eqx.is_array))
    _found(step, model, state, x, jax.random.key(0), says="jaxops.cosine_similarity")
    assert not x.is_deleted()


def test_a_model_may_branch_on_a_float_and_a_batch_may_hold_names():
    class Model(eqx.Module):
        shift: float

        def __call__(self, batch):
            return jnp.log(batch["x"] - self.shift) if self.shift else batch["x"]  # here

    _found(Model.__call__, Model(0.5), {"x": X, "names": np.array(["a", "b", "c"])})


def test_an_nnx_model_keeps_its_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @nnx.jit
    @nnx.grad
    def gradient(model, x):
        return jnp.log(model(x)).sum()  # here

    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    x = jnp.array([[1.0], [1.0]])
    _found(gradient, model, x, backward=True)
    assert model.mean[0] == 0


def test_what_an_nnx_step_updates_in_place_is_an_output():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.mask, model.key = nnx.Variable(jnp.array([0, -inf])), nnx.Variable(jax.random.key(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def loss(model, x):
        return jnp.linalg.norm(model(x))  # here

    @nnx.jit
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(loss)(model, x)
        optimizer.update(model, grads)
        return value

    _found(step, model, optimizer, jnp.zeros(2), backward=True)
    assert find_nan(step, model, optimizer, jnp.ones(2)) is None
    assert np.isfinite(model.kernel[...]).all()


def test_what_is_written_into_a_dictionary_is_an_output():
    def step(state):
        state["log"] = jnp.log(state["x"])  # here

    _found(step, {"x": X})


@pytest.mark.parametrize(
    ("f", "sign", "says"),
    [
        (jnp.linalg.cholesky, -1, "positive definite"),
        (lambda a: jnp.linalg.eigh(a)[1], 1, "distinct eigenvalues"),
        (lambda a: jnp.linalg.svd(a + 0 * a[0], full_matrices=False)[0], 0, "distinct singular"),
    ],
)
def test_decompositions(f, sign, says):
    finding = find_nan(jax.value_and_grad(lambda a: f(a).sum()), sign * jnp.eye(2))
    assert says in finding.cure


def test_shard_map_is_one_step():
    def f(x):
        return jax.shard_map(jnp.log, mesh=mesh(i=3), in_specs=P("i"), out_specs=P("i"))(x)  # here

    assert _found(f, X).primitive == "shard_map"


def test_a_nan_that_only_the_compiled_program_makes():
    def f(a, b):
        return jnp.sqrt(a * a - b)  # fused into one rounding, the difference is below 0

    a = np.float32([0.1, 0.3, 0.7, 1.1])
    if np.isnan(jax.jit(f)(a, a * a)).any():
        assert find_nan(f, a, a * a).primitive == "compilation"
    else:
        pytest.skip("this processor does not fuse a product with a sum")


def test_refusals():
    with pytest.raises(TypeError, match="find_nan: `fun` must be a function"):
        find_nan(X)
    with pytest.raises(TypeError, match="find_nan: `args` must be concrete"):
        jax.jit(lambda x: find_nan(jnp.log, x))(X)


def test_a_ref_is_refused_and_left_as_it_was():
    def step(ref, x):
        ref[...] = jnp.log(x)

    ref = jax.new_ref(X)
    for call in ((step, ref, X), (jax.jit(lambda x: step(jax.new_ref(x), x)), X)):
        with pytest.raises(TypeError, match=r"find_nan: `fun` must not use a `jax.Ref`"):
            find_nan(*call)
    assert ref[1] == -1


@pytest.mark.parametrize(
    ("f", "x", "name"),
    [
        (lambda x: jnp.arctan2(x, x), 0.0, "arctan2"),
        (lambda z: jnp.angle(z), 0j, "angle"),
        (lambda x: jnp.arccosh(x), 1.0, "arccosh"),
        (lambda x: lax.acosh(x), 1.0, "arccosh"),
        (lambda x: jnp.arcsin(2 * x), 0.5, "arcsin"),
        (lambda x: lax.map(jnp.cbrt, x[None])[0], 0.0, "cbrt"),
        (jnp.arccosh, 1.0, "arccosh"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_derivative_is_named_for_the_function_on_the_line(f, x, name, wrap):
    finding = find_nan(jax.grad(wrap(f)), x)
    assert f"The derivative of `{name}` is" in finding.cause
    assert "jaxops" not in finding.cure


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_missing_target_is_blamed_where_a_zero_cotangent_meets_it(closed_over):
    def loss(w, y):
        errors = w * jnp.arange(3) - (missing if closed_over else y)
        squares = errors**2  # here
        return jnp.nanmean(squares)

    missing = np.float32([1, nan, 2])
    finding = _found(jax.value_and_grad(loss), 0.5, missing, backward=True, says="jaxops.guard")
    assert ("A constant" if closed_over else "`args[1]` already holds NaN") in finding.cause
    assert find_nan(jax.grad(jaxops.guard(loss)), 0.5, missing) is None


@jax.custom_vjp
def _root_by_a_rule(x):
    return jnp.sqrt(x)


_root_by_a_rule.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (0.5 * lax.rsqrt(x) * g,))


def _on_devices(f):
    return jax.shard_map(f, mesh=mesh(i=3), in_specs=P("i"), out_specs=P("i"))


ZEROS = {
    "where": (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), True),
    "index": (lambda x: jnp.log(x)[0], True),
    "factor": (lambda x: (jnp.sqrt(jnp.abs(x)) * jnp.array([1, 1, 0])).sum(), True),
    "rule": (lambda x: _root_by_a_rule(x)[0], True),
    "scan": (lambda x: lax.map(jax.checkpoint(jnp.sqrt), x)[0], True),
    "shard_map": (lambda x: _on_devices(jnp.sqrt)(x)[0], True),
    "layers": (lambda w: jnp.tanh(jnp.tanh(jnp.diag(jnp.log(X)) @ w) * w)[0], True),
    "forces": (lambda x: jax.grad(lambda x: (jnp.abs(x) ** 1.5).sum())(x)[0], True),
    "pole": (lambda x: jnp.sqrt(jnp.abs(x)).sum(), False),
    "zero derivative": (lambda x: jnp.sqrt(x[2] * x[2]), True),
    "zero derivative in a rule": (lambda x: jnp.sqrt(jaxops.squared_norm(x[2:])), True),
    "both kinds": (lambda x: jnp.sqrt(0 * x)[1], True),
    "a computed zero": (lambda x: jnp.cos(jnp.sqrt(x[2])), False),
    "a mixture": (lambda x: jax.nn.logsumexp(jnp.log(x[::2])), False),
    "a hidden NaN": (lambda x: jnp.maximum(0, np.float32([1, nan]) * x[0]).sum(), False),
    "a bad value": (lambda x: jnp.sqrt(x)[1], False),
    "an infinite loss": (lambda x: jnp.log(1 - jnp.tanh(8 * x[0]) ** 2), False),
    "a mask times inf": (
        lambda x: (np.float32([1, -inf]) * x[0] * np.float32([1, 0])).sum(),
        False,
    ),
}


@pytest.mark.full
@pytest.mark.parametrize(("loss", "was_zero"), ZEROS.values(), ids=ZEROS)
def test_guard_is_offered_exactly_when_it_cures(loss, was_zero):
    assert np.isfinite(jax.jit(jax.grad(jaxops.guard(loss)))(X)).all() == was_zero
    assert ("jaxops.guard" in str(find_nan(jax.grad(loss), X).cure)) == was_zero
    again = find_nan(jax.grad(jaxops.guard(loss)), X)
    assert again is None if was_zero else "jaxops.guard" not in str(again.cure)


def _straight_bond(points):
    a, b = points[0] - points[1], points[2] - points[1]
    return (jnp.arccos(a @ b / jnp.linalg.norm(a) / jnp.linalg.norm(b)) - jnp.pi) ** 2


def _determinant(t):
    return jnp.linalg.det(jnp.diag(jnp.array([1.0, 1, 0, 0])) + t * jnp.eye(4))


@pytest.mark.full
def test_guard_is_not_offered_where_it_leaves_the_nan_or_gives_a_wrong_number():
    points = jnp.array([[-1.0, 0], [0, 0], [1, 0]])
    assert "guard" not in find_nan(jax.grad(_straight_bond), points).cure
    for first in (jax.grad, jax.jacfwd):
        assert "guard" not in find_nan(jax.grad(first(_determinant)), 0.0).cure


def test_guard_is_not_offered_where_it_raises():
    def refusing(x):
        seen.append(x)
        if is_guarded.value:
            raise TypeError("this function cannot be guarded")
        return jnp.sqrt(x)[0]

    seen = []
    assert "guard" not in find_nan(jax.grad(refusing), X).cure
    assert len(seen) == 2


def test_guard_is_not_offered_while_another_nan_would_stay():
    def loss(x):
        masked = jnp.sqrt(x[:2])[0]
        return masked + jnp.cbrt(x[2])  # here

    assert "guard" not in _found(jax.grad(loss), X, backward=True).cure


def _by_equinox(loss):
    return eqx.filter_jit(eqx.filter_value_and_grad(loss))


def _in_a_loop(loss):
    return lambda x: lax.scan(lambda x, _: (x - jax.grad(loss)(x) / 8, None), x, length=2)[0]


@pytest.mark.parametrize("step_of", [lambda f: jax.jit(jax.jacrev(f)), _by_equinox, _in_a_loop])
def test_guard_is_tried_inside_a_step_that_has_run_and_leaves_it_as_it_was(step_of):
    step, tracer = step_of(lambda x: jnp.sqrt(x)[0]), sys.gettrace()
    before = step(X)
    assert "jaxops.guard(loss)" in find_nan(step, X).cure
    assert sys.gettrace() is tracer
    close(step(X), before)
    assert "jaxops.guard(loss)" in find_nan(step, X).cure


def test_a_hijax_rule_is_named():
    root = hijax_op(jnp.sqrt, X, backward=lambda x, g: g / (2 * jnp.sqrt(x)))
    finding = find_nan(jax.grad(lambda x: root(x).sum()), 0 * X)
    assert finding.backward
    assert "The derivative of `Op` is not finite here: div(1, 0) = inf" in finding.cause


def test_operands_are_printed_only_if_they_give_the_result():
    assert "integer_pow(0, -2) = inf" in find_nan(lambda x: x**-2, 0.0).cause
    assert "reduce_sum(...) = inf" in find_nan(jnp.sum, jnp.full(2, 3e38)).cause


def test_an_op_is_not_its_own_cure():
    finding = find_nan(jax.grad(lambda p: jaxops.xlogy(p, p)), 0.0)
    assert "The derivative of `jaxops.xlogy`" in finding.cause
    assert "jaxops" not in finding.cure


def test_a_zero_cotangent_that_the_caller_gives():
    def pull_back(x, g):
        return jax.vjp(jnp.sqrt, x)[1](g)  # here

    _found(pull_back, X, np.float32([1, 0, 0]), backward=True, says="jaxops.guard")


def test_a_line_inside_guard_is_named():
    def loss(x):
        return jnp.sqrt(x).sum()  # here

    _found(jax.grad(jaxops.guard(loss)), jnp.zeros(2), backward=True, says="jaxops.safe_sqrt")


def test_an_inf_that_a_state_holds_on_purpose_is_blamed_last():
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=10)
    optimizer = optax.chain(optax.sgd(0.1), plateau)

    def loss(w):
        return jnp.linalg.norm(w)  # here

    def step(w, state):
        value, gradient = jax.value_and_grad(loss)(w)
        return optimizer.update(gradient, state, w, value=value)

    state = optimizer.init(jnp.zeros(2))
    _found(step, jnp.zeros(2), state, backward=True)
    assert "best_value" in find_nan(step, jnp.ones(2), state).cause


@pytest.mark.parametrize(
    ("f", "second", "primitive"),
    [
        (jnp.linalg.cholesky, -1, "cholesky"),
        (jnp.linalg.inv, 0, "triangular_solve"),
        (jnp.linalg.cholesky, nan, "input"),
    ],
)
def test_each_matrix_of_a_stack_has_its_own_cause(f, second, primitive):
    def program(a):
        return f(a.at[0].set(jnp.log(a[0] - 5)))[1]

    a = np.float32([np.eye(2), second * np.eye(2)])
    assert find_nan(program, a).primitive == primitive
    assert find_nan(lambda a: f(a.at[0].set(jnp.log(a[0] - 5)))[0], a).primitive == "log"


def test_memory_grows_with_the_rows_of_a_loop():
    def logs(x):
        return lax.map(lambda row: jnp.log(row), x)

    def peak(rows):
        x = -jnp.ones((rows, 1024))
        find_nan(logs, x)
        tracemalloc.start()
        find_nan(logs, x)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(128) < 5 * peak(32)
    assert find_nan(lambda x: (2 * logs(x))[290], -jnp.ones((300, 1))).iteration == 290


@pytest.fixture
def remat3():
    jax.config.update("jax_remat3", True)
    yield
    jax.config.update("jax_remat3", False)


def test_the_new_checkpoint(remat3):
    @jax.checkpoint
    def f(x):
        y = jnp.sqrt(x)  # here
        return jnp.where(x > -1, y, 0).sum()

    assert _found(f, X - 0.5).primitive == "sqrt"
    assert _found(jax.grad(f), X[:2], backward=True, says="jaxops.guard").primitive == "sqrt"
    assert find_nan(jax.grad(jaxops.guard(f)), X[:2]) is None


def test_keywords_are_passed_on():
    def f(x, *, shift, mode):
        return jnp.log(x + shift) if mode == "log" else x + shift

    assert find_nan(f, X, shift=2.0, mode="log") is None
    assert find_nan(f, X, shift=0.5, mode="log").primitive == "log"
    assert "`kwargs['shift']`" in find_nan(f, X, shift=nan, mode="sum").cause


def _matern(x):
    r = jnp.linalg.norm(x)
    return (1 + r + r * r / 3) * jnp.exp(-r)


def _quaternion(w):
    angle = jnp.linalg.norm(w)
    return jnp.sin(angle / 2) * w[0] / angle


@pytest.mark.parametrize(
    ("program", "x", "limit"),
    [
        (jax.hessian(_matern), [0.0, 0], "-0.3333"),
        (jax.grad(_quaternion), [0.0, 0], "0.5"),
        (jax.grad(lambda w: jax.nn.logsumexp(jnp.log(w) + 2 * jnp.arange(2))), [1.0, 0], "7.389"),
        (jax.grad(lambda x: jnp.cbrt(x**3).sum()), [0.0], "1"),
    ],
    ids=["kernel", "rotation", "mixture", "zero derivative"],
)
def test_no_cure_is_offered_that_misses_the_limit(program, x, limit):
    finding = find_nan(program, jnp.array(x))
    assert "singular here, but the function is not: `result[" in finding.cause
    assert f"tends to {limit} " in finding.cause
    assert not any(
        f"jaxops.{op}`" in finding.cure for op in ("guard", "l2_norm", "normalize", "log")
    )


def test_a_where_and_a_mask_are_named_only_if_there_is_one():
    def says(words, loss, x):
        finding = find_nan(jax.grad(loss), x)
        return words in f"{finding.cause} {finding.cure}"

    assert says("after a `where`", lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), X)
    assert not says("after a `where`", lambda x: jnp.sqrt(x)[0], X)
    assert not says("after a `where`", _matern, jnp.zeros(2))
    assert says("by the mask", lambda x: (jnp.array([1, -inf]) * x * jnp.array([1, 0])).sum(), 1.0)
    assert not says("mask", lambda s: jnp.log(jax.scipy.special.ndtr(inf / s) - 0.5), 1.0)
    padded = jnp.array([1, inf])
    assert not says("mask", lambda k: jnp.where(padded < inf, (k * padded) ** 2, 0).sum(), 1.0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jaxops.guard])
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_inner_function_of_a_loss_on_forces_is_named_if_that_cures(wrap, is_masked):
    def energy(points, w):
        pairs = jnp.exp(-w * jnp.linalg.norm(points[:, None] - points, axis=-1))
        return (pairs * (1 - is_masked * jnp.eye(2))).sum()

    def loss(w, energy=energy):
        return (jax.grad(energy)(jnp.eye(2), w) ** 2).sum()

    cure = find_nan(jax.grad(wrap(loss)), 0.5).cure
    assert ("jaxops.guard(energy)" in cure) == ("jaxops.guard" in cure) == is_masked
    assert np.isfinite(jax.jit(jax.grad(lambda w: loss(w, jaxops.guard(energy))))(0.5)) == is_masked


def _checked(y):
    return eqx.error_if(y, jnp.isnan(y).any(), "not a number")


def _solved(y):
    return lineax.linear_solve(lineax.MatrixLinearOperator(jnp.eye(3)), y).value


@pytest.mark.parametrize("check", [_checked, _solved, lambda y: lax.map(_checked, y)])
def test_a_nan_that_trips_a_check(check):
    def loss(x):
        y = jnp.sqrt(x)  # here
        return check(y).sum()

    _found(jax.jit(jax.grad(loss)), X, says="A check in the function")


def test_a_check_that_no_nan_trips_still_raises():
    with pytest.raises((RuntimeError, ValueError), match="negative"):
        find_nan(lambda x: eqx.error_if(jnp.sqrt(x), (x < 0).any(), "negative"), X)
