"""`find_wrong_gradient` names the line, marked `# here`, at which a dtype loses the digits."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from jaxops._src.debugging import calls, lost_digits
from jaxops.debug import find_wrong_gradient
from tests.helpers import close, f64, mesh, normal

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("error:find_wrong_gradient"),
]
full = pytest.mark.full

F16, BF16, F32 = jnp.float16, jnp.bfloat16, jnp.float32
LONG = np.array([300, 400], F16)


def _found(fun, *args, says, numbers=None):
    finding = find_wrong_gradient(fun, *args)
    assert linecache.getline(finding.filename, finding.line).endswith("# here\n"), finding
    assert all(words in str(finding) for words in says), finding
    if numbers:
        close([finding.autodiff, finding.differences], numbers, 1e-3, 0)
    return finding


def _digits_alone(fun, *args):
    """The search without the one in float64, which is slow on a network or a long loop."""
    call = calls.trace("find_wrong_gradient", fun, args, {})
    return lost_digits.search(call, list(range(len(call.arrays))), [])


def _unit(x):
    length = jnp.linalg.norm(x)  # here
    return (x / length)[0]


def test_an_overflow_in_a_norm():
    says = ["overflow of float16", "jaxops.normalize", "`result` by `args[0][0]`"]
    finding = _found(_unit, LONG, says=says, numbers=[0, 400**2 / 500**3])
    assert (finding.backward, finding.primitive, finding.operands) == (False, "mul", (300, 300))
    assert find_wrong_gradient(lambda x: jaxops.normalize(x)[0], LONG) is None


def test_a_row_that_is_looked_up_often():
    table, ids = jnp.ones((2, 1), BF16), jnp.ones(4096, int)

    def total(table):
        rows = table[ids]  # here
        return rows.sum()

    says = ["long sum in bfloat16", "jaxops.embed", "`args[0][1, 0]`"]
    assert _found(total, table, says=says, numbers=[256, 4096]).backward
    assert _digits_alone(lambda table: jaxops.embed(table, ids).sum(), table) is None


@full
def test_a_variance_far_from_zero():
    # The squares lie near 1e8, where float32 holds only multiples of 8. The variance is 1.25.
    x = jnp.array([9999.0, 10000.0, 10001.0, 10002.0])

    def spread(x):
        squares, mean = jnp.mean(x**2), jnp.mean(x)
        variance = squares - mean**2  # here
        return jnp.sqrt(variance + 1)

    finding = _found(spread, x, says=["cancellation in float32", "place of 1.25", "jaxops.std"])
    i = next(i for i in range(4) if f"`args[0][{i}]`" in finding.cause)
    close(finding.differences, (f64(x)[i] - 10000.5) / (4 * 1.5), 1e-3)
    close(finding.autodiff, jax.jit(jax.grad(spread))(x)[i], 1e-3)
    assert _digits_alone(lambda x: jnp.sqrt(jnp.var(x) + 1), x) is None


@pytest.mark.oldest
def test_the_tail_of_expm1():
    def tail(x):
        y = jnp.expm1(x)  # here
        return 1e9 * y

    if jax.grad(tail)(-20.0) == 0:  # JAX 0.10 takes the derivative as `expm1(x) + 1`
        says = ["cancellation in float32", "jnp.exp(x) - 1"]
        assert _found(tail, -20.0, says=says, numbers=[0, 1e9 * np.exp(-20)]).backward
    else:
        assert find_wrong_gradient(tail, -20.0) is None
    assert _digits_alone(lambda x: 1e9 * (jnp.exp(x) - 1), -20.0) is None


@full
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("fun", "op", "true"),
    [(jnp.tanh, "tanh", np.cosh(8) ** -2), (jax.nn.sigmoid, "sigmoid", np.cosh(4) ** -2 / 4)],
)
def test_a_saturated_activation(fun, op, true):
    def saturated(x):
        return fun(x)  # here

    _found(saturated, BF16(8), says=["cancellation in bfloat16", f"jaxops.{op}"], numbers=[0, true])
    assert _digits_alone(getattr(jaxops, op), BF16(8)) is None


def _in_a_scan(x):
    rows = jnp.stack([jnp.array([3, 0], F16), x])
    return lax.scan(lambda total, row: (total + _unit(row), None), F16(0), rows)[0]


WRAPPERS = {
    "jit": jax.jit(_unit),
    "checkpoint": jax.checkpoint(_unit),
    "scan": _in_a_scan,
    "cond": lambda x: lax.cond(x[0] > 0, _unit, jnp.sum, x),
    "guard": jaxops.guard(_unit),
    "a larger auxiliary result": lambda x: (_unit(x), x.sum()),
    "a later result": lambda x: (x[1] / 2**14, _unit(x)),
}


@full
@pytest.mark.parametrize("fun", WRAPPERS.values(), ids=WRAPPERS)
def test_through_transforms(fun):
    finding = _found(fun, LONG, says=["overflow"], numbers=[0, 0.00128])
    assert (finding.iteration, finding.backward) == (1 if fun is _in_a_scan else None, False)


@full
def test_on_a_mesh():
    with jax.set_mesh(mesh("Explicit", a=2)):
        x = jax.device_put(np.stack([LONG, LONG]), jax.P("a"))
        _found(lambda x: jax.vmap(_unit)(x).sum(), x, says=["overflow"], numbers=[0, 0.00128])

        def mapped(x):
            return jax.shard_map(jax.vmap(_unit), out_specs=jax.P("a"))(x).sum()  # here

        _found(mapped, x, says=["`shard_map`, taken as a whole"], numbers=[0, 0.00128])


@full
def test_an_array_of_results_and_a_later_argument():
    def scaled(scale, x):
        return scale * jnp.stack([0 * x[0], _unit(x)])

    _found(scaled, F16(2), LONG, says=["`result[1]` by `args[0]`"], numbers=[0, 0.6])
    says = ["`result` by `args[1][0]`"]
    _found(lambda a, x: a + _unit(x), F16(2), LONG, says=says, numbers=[0, 0.00128])


@full
def test_a_while_loop_has_no_reverse_mode_and_hides_no_other_argument():
    def both(x, start):
        return _unit(x) + lax.while_loop(lambda c: c < 3, lambda c: c + 1, start)

    _found(both, LONG, F16(0.5), says=["overflow"], numbers=[0, 0.00128])


@full
@pytest.mark.oldest
def test_inside_custom_rules():
    root = jax.custom_vjp(lambda x: jnp.cbrt(x))

    def backward(x, g):
        square = x * x  # here
        return (g / (3 * jnp.cbrt(square)),)

    def call(x):
        """JAX 0.10 gives a backward rule's equations the line of the call."""
        return root(x)  # here

    def surprise(logits):
        p = jax.nn.softmax(logits)  # here
        return -jnp.log(p[0])

    root.defvjp(lambda x: (root(x), x), backward)
    assert _found(call, F16(1000), says=["overflow"], numbers=[0, 1 / 300]).backward
    finding = _found(surprise, np.array([0, 20], F16), says=["underflow", "jaxops.log_softmax"])
    assert np.isnan(finding.autodiff)
    assert finding.differences == -1


@full
def test_a_small_cotangent_underflows():
    def loss(w, scale=2.0**-30):
        y = 1024 * w.astype(F16)
        upcast = y.astype(F32)  # here
        return scale * upcast

    says = ["underflow of float16", "scale the loss"]
    assert _found(loss, 1.0, says=says, numbers=[0, 2.0**-20]).backward
    assert _digits_alone(lambda w: loss(w, 2.0**-10), 1.0) is None


@full
def test_a_scan_sums_the_gradient_of_what_it_closes_over():
    def total(w):
        def add(total, _):
            return total + w.astype(F32), None  # here

        return lax.scan(add, 0.0, length=512)[0]

    finding = _digits_alone(total, BF16(1))
    assert linecache.getline(finding.filename, finding.line).endswith("# here\n"), finding
    assert finding.cause.startswith("A long sum in bfloat16")
    assert (finding.autodiff, finding.differences, finding.backward) == (256, 512, True)


@full
def test_a_large_angle_magnifies_its_rounding():
    def rotary(q, position):
        angle = position.astype(BF16) * 0.75  # 750.75, where bfloat16 has steps of 4
        return q * jnp.cos(angle)  # here

    says = ["magnified rounding error of bfloat16", "float32"]
    close(_found(rotary, BF16(1), np.int32(1001), says=says).differences, np.cos(750.75), 1e-3)


@full
def test_a_wrong_rule_comes_before_lost_digits():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvps(lambda t, y, x: 3 * t)

    def both(x):
        return double(_unit(x))  # here

    _found(both, LONG, says=["custom rule"])


def _transformer(rng, dtype):
    """The gradient of its key bias is 0, and that of the scale before the norm nearly so."""
    shapes = {"table": (20, 16), "up": (16, 32), "down": (32, 16), "key bias": (16,)}
    shapes |= dict.fromkeys("qkv", (16, 16))
    params = {k: normal(rng, *shape, dtype=dtype) / 4 for k, shape in shapes.items()}
    tokens = rng.integers(0, 20, (2, 9))

    def loss(p):
        x = p["table"][tokens[:, :-1]]
        q, k, v = (jax.nn.standardize(x) @ p[name] for name in "qkv")
        scores = q @ (k + p["key bias"]).mT / 4
        x += jax.nn.softmax(jnp.where(np.tri(8, dtype=bool), scores, -jnp.inf)) @ v
        x += jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"]
        logits = (jax.nn.standardize(p["scale"] * x) @ p["table"].T).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss, params | {"scale": dtype(1.5)}


def _at_a_minimum(rng, dtype):
    x, y = normal(rng, 64, 4, dtype=dtype), normal(rng, 64, dtype=dtype)
    best = np.linalg.lstsq(f64(x), f64(y))[0].astype(F32)
    return lambda w: jnp.mean(((x @ w.astype(dtype)).astype(F32) - y) ** 2), best


def _a_perfect_fit(rng, dtype):
    x, w = normal(rng, 16, 4, dtype=dtype), normal(rng, 4, dtype=dtype)
    return lambda w, y: optax.l2_loss(x @ w, y).mean(), w, x @ w


def _near_ties(rng, dtype):
    def largest(x):
        x = x.astype(dtype)
        return x.max(-1).sum() + jnp.sort(x)[:, -2].sum()

    return largest, 100 + normal(rng, 8, 64) / 16


HEALTHY = [_transformer, _at_a_minimum, _a_perfect_fit, _near_ties]


@full
@pytest.mark.parametrize("program", HEALTHY)
def test_no_false_alarm_though_a_gradient_is_far_off(program, rng):
    fun, *args = program(rng, BF16)
    assert _digits_alone(fun, *args) is None


@full
def test_an_accurate_gradient_is_not_searched(monkeypatch, rng):
    def biased(x, bias):
        return jax.nn.softmax(x + bias)[0]

    monkeypatch.setattr(lost_digits, "Roundoff", lambda: pytest.fail("it recorded a run"))
    assert _digits_alone(biased, normal(rng, 4, dtype=BF16), BF16(0.3)) is None
    assert _digits_alone(lambda x: jnp.exp(-x * x), 12.0) is None  # too small for float32
