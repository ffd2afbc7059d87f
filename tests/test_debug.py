"""`find_nan` names the line that is marked `# here` in each test."""

import inspect
import linecache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops.debug import find_nan
from tests.helpers import inf, mesh, nan

pytestmark = pytest.mark.usefixtures("quick_compile")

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


def test_a_flax_model_keeps_its_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @nnx.jit
    @nnx.grad
    def gradient(model, x):
        return jnp.log(model(x)).sum()  # here

    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    x = jnp.array([[1.0], [1.0]])
    _found(gradient, model, x, backward=True)
    assert model.mean[0] == 0


def test_what_a_step_updates_in_place_is_an_output():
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
