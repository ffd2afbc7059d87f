"""`chunk` on the forms that a language model's loss takes in real code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.hlo_cost import cost
from benchmarks.race import relative_error
from jaxops._src.jaxprs.control_flow import equations
from tests.chunk.checks import MAX_BYTES, assert_chunked, products, step
from tests.helpers import close, f64, mesh, nan, normal

pytestmark = pytest.mark.usefixtures("quick_compile")

_RNG = np.random.default_rng(0)
HIDDEN, KERNEL = normal(_RNG, 4, 12, 3), normal(_RNG, 3, 40)
LABELS, MASK = _RNG.integers(40, size=(4, 12)), _RNG.uniform(size=(4, 12)) < 0.7
TEACHER = normal(_RNG, 4, 12, 2), normal(_RNG, 2, 40)


def _nll(logits, labels=LABELS):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def _shifted(hidden, kernel):
    losses = _nll((hidden @ kernel).astype(jnp.float32)[:, :-1], LABELS[:, 1:])
    return (losses * MASK[:, 1:]).sum() / MASK[:, 1:].sum()


def _one_sum(hidden, kernel):
    targets = one_hot(LABELS, 40) * MASK[..., None]
    return -(jax.jit(log_softmax)(jax.jit(jnp.matmul)(hidden, kernel)) * targets).sum() / 48


def _flat_with_arange(hidden, kernel):
    log_probs = log_softmax((hidden @ kernel).reshape(-1, 40))
    return -log_probs[jnp.arange(48), LABELS.ravel()].mean()


def _with_metrics(hidden, kernel):
    logits = 5 * jnp.tanh(jnp.einsum("btd,vd->btv", hidden, kernel.T) / 5)
    losses = _nll(logits)
    hits = logits.argmax(-1) == LABELS
    return losses.mean(where=MASK), {"accuracy": hits.mean(), "each": losses, "top": logits.max()}


@jax.custom_vjp
def _with_z_loss(logits, targets):
    z = logsumexp(logits, -1)
    return z - (targets * logits).sum(-1) + 0.1 * z**2, 0.1 * z**2


def _with_z_loss_backward(saved, g):
    """It ignores one cotangent, and doubles the true gradient, so that it shows."""
    logits, targets = saved
    derivative = (1 + 0.2 * logsumexp(logits, -1, keepdims=True)) * jax.nn.softmax(logits) - targets
    return 2 * g[0][..., None] * derivative, -g[0][..., None] * logits


_with_z_loss.defvjp(lambda *args: (_with_z_loss(*args), args), _with_z_loss_backward)


def _custom_rule(hidden, kernel):
    losses, z = _with_z_loss(hidden @ kernel, one_hot(LABELS + (hidden[..., 0] > 9), 40))
    return (losses + z).mean(), z.mean()


def _adapter(hidden, kernel):
    low = jnp.einsum("btd,dr->rbt", hidden, jnp.sin(kernel[:, :2]))
    return _nll(hidden @ kernel + jnp.einsum("rbt,rv->btv", low, kernel[:2] ** 2)).mean()


def _teacher(hidden, kernel):
    teacher = log_softmax(lax.stop_gradient(jnp.matmul(*TEACHER)))
    return (jnp.exp(teacher) * (teacher - log_softmax(hidden @ kernel))).sum(-1).mean()


def _two_heads(hidden, kernel):
    return _nll(hidden @ kernel).mean() + _nll(jnp.tanh(hidden) @ kernel, LABELS[::-1]).mean() / 3


def _log_probs(hidden, kernel):
    logits = (hidden @ kernel)[:, 4:]
    picked = jnp.take_along_axis(log_softmax(logits), LABELS[:, 4:, None], -1)[..., 0]
    return jnp.where(MASK[:, 4:], picked, 0)


def _dpo(hidden, kernel):
    sums = _log_probs(hidden, kernel).sum(1)
    return -jax.nn.log_sigmoid(0.1 * (sums[:2] - sums[2:])).mean()


def _grpo(hidden, kernel):
    old = lax.stop_gradient(_log_probs(hidden + 0.1, kernel))
    ratio = jnp.exp(_log_probs(hidden, kernel) - old)
    return -jnp.minimum(ratio, ratio.clip(0.8, 1.2)).mean()


def _learned_weights(hidden, kernel):
    weights = jax.nn.softmax(hidden[..., 0], axis=None)
    return (weights * _nll(hidden @ kernel + kernel[0])).sum() + (kernel**2).mean()


def _weighted_by_itself(hidden, kernel):
    losses = _nll(hidden @ kernel)
    return (lax.stop_gradient(losses / losses.sum()) * losses).sum()


def _accumulated(hidden, kernel):
    def add(total, scale):
        return total + _nll(scale * hidden @ kernel).mean(), None

    return lax.scan(add, 0.0, jnp.array([1.0, 0.5]))[0]


LOSSES = {
    "shifted": _shifted,
    "one sum": _one_sum,
    "metrics": _with_metrics,
    "dpo": _dpo,
    "custom rule": _custom_rule,
    "arange": _flat_with_arange,
    "adapter": _adapter,
    "teacher": _teacher,
    "two heads": _two_heads,
    "grpo": _grpo,
    "learned weights": _learned_weights,
    "weighted by itself": _weighted_by_itself,
    "in a loop": _accumulated,
    "in a checkpoint": jax.checkpoint(_shifted),
    "out of a checkpoint": lambda x, w: _nll(jax.checkpoint(jnp.matmul)(x, w)).mean(),
    "in a branch": lambda x, w: lax.cond(x.sum() < 99, _shifted, lambda *_: 0.0, x, w),
    "our op": lambda x, w: jaxops.softmax_cross_entropy(x @ w, LABELS, label_smoothing=0.1).mean(),
    "tail in a jit": lambda x, w: jax.jit(lambda a, b: (a.mean(), b.max()))(
        _nll(x @ w), (x @ w).argmax(-1)
    ),
    "a head on a head": lambda x, w: _nll((x * _nll(x @ w)[..., None]) @ w).mean(),
    "scaled for each sequence": lambda x, w: _nll(
        (z := x @ w) * (z**2).mean((1, 2), keepdims=True)
    ).mean(),
    "top k": lambda x, w: lax.top_k(x @ w, 3),
    "balance of classes": lambda x, w: (jax.nn.softmax(x @ w).mean((0, 1)) ** 2).sum(),
}
_QUICK = ("shifted", "dpo", "custom rule")


@pytest.mark.oldest
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.full] * (x not in _QUICK)) for x in LOSSES]
)
def test_all_results_and_gradients_agree(name):
    assert_chunked(LOSSES[name], HIDDEN, KERNEL)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("shifted", 3),
        ("one sum", 3),
        ("metrics", 3),
        ("custom rule", 3),
        ("two heads", 6),
        ("dpo", 4),
    ],
)
def test_a_linear_loss_takes_the_products_of_the_plain_one(name, count):
    def loss(*args):
        first, *others = jax.tree.leaves(LOSSES[name](*args))
        return first, others

    assert products(jaxops.chunk(loss, max_bytes=MAX_BYTES), HIDDEN, KERNEL) == count


@pytest.mark.full
def test_a_head_with_fewer_than_twice_as_many_tokens_as_features():
    def loss(hidden, kernel, labels):
        return _nll((hidden @ kernel).astype(jnp.float32), labels).mean()

    shapes = [((1, 8192, 5376), jnp.bfloat16), ((5376, 262_144), jnp.bfloat16), ((1, 8192), "i4")]
    chunked = jax.make_jaxpr(jax.grad(jaxops.chunk(loss), (0, 1)))(
        *(jax.ShapeDtypeStruct(*x) for x in shapes)
    )
    assert all(v.aval.size != 8192 * 262_144 for eqn in equations(chunked) for v in eqn.outvars)


@pytest.mark.full
def test_around_a_gradient():
    def loss(hidden, kernel):
        return -jnp.take_along_axis(log_softmax(hidden @ kernel), LABELS[..., None], -1).mean()

    assert_chunked(jax.grad(loss, (0, 1)), HIDDEN, KERNEL)


@pytest.mark.full
def test_tokens_that_a_slice_drops_are_not_computed():
    spoiled = jnp.asarray(HIDDEN).at[:, -1].set(nan)
    found = step(jaxops.chunk(_shifted, max_bytes=MAX_BYTES))(spoiled, KERNEL)
    close(found, step(_shifted)(HIDDEN, KERNEL), 2e-4, 2e-5)


@pytest.mark.full
@pytest.mark.parametrize("name", ["learned weights", "dpo"])
def test_higher_derivatives_and_forward_mode(name):
    def derivatives(fun, *args):
        tangent = jax.jvp(jaxops.forward_mode(fun), args, args)[1]
        return tangent, *jax.grad(lambda *x: jnp.vdot(jax.grad(fun)(*x), HIDDEN), (0, 1))(*args)

    funs = jaxops.chunk(LOSSES[name], max_bytes=MAX_BYTES), LOSSES[name]
    close(*(jax.jit(derivatives, static_argnums=0)(f, HIDDEN, KERNEL) for f in funs), 2e-4, 2e-5)


@pytest.mark.full
@pytest.mark.parametrize("wrap", [jaxops.guard, jax.checkpoint, "vmap"])
def test_transforms_around_it(wrap):
    def mapped(fun):
        return lambda x, w: jax.vmap(fun, (0, None))(jnp.stack([x, -x]), w)

    assert_chunked(_with_metrics, HIDDEN, KERNEL, wrap=mapped if wrap == "vmap" else wrap)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_with_a_loss_scale(dtype):
    """Without the scale, the cotangents of the logits would underflow in float16."""

    def gradients(fun, *args):
        return jax.jit(jax.grad(lambda *x: 2.0**20 * fun(*x), (0, 1)))(*args)

    def loss(hidden, kernel):
        return _shifted(hidden, kernel) / 2**20

    args = HIDDEN.astype(dtype), KERNEL.astype(dtype)
    exact = list(map(f64, gradients(loss, *(x.astype(np.float32) for x in args))))
    with jax.default_matmul_precision(None):
        found = gradients(jaxops.chunk(loss, max_bytes=MAX_BYTES), *args)
        assert relative_error(found, exact) < 1.5 * relative_error(gradients(loss, *args), exact)


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize("name", ["metrics", "dpo"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh(kind, name):
    def loss(hidden, kernel):
        if name == "dpo":
            return jnp.square(_log_probs(hidden, kernel).sum(1)).mean()
        place = jax.reshard if kind == "Explicit" else lax.with_sharding_constraint
        losses = -(log_softmax(place(hidden @ kernel, P("data"))) * one_hot(LABELS, 40)).sum(-1)
        return losses.mean(), losses

    with jax.set_mesh(mesh(kind, data=2)):
        assert_chunked(loss, jax.device_put(HIDDEN, P("data")), jax.device_put(KERNEL, P()))


@pytest.mark.full
def test_a_mesh_sends_what_the_plain_loss_sends():
    devices = mesh(data=4)
    shapes = [
        ((8, 256, 64), "f4", P("data")),
        ((64, 4096), "f4", P("data")),
        ((8, 256), "i4", P("data")),
    ]
    args = [jax.ShapeDtypeStruct(*x[:2], sharding=NamedSharding(devices, x[2])) for x in shapes]

    def loss(hidden, kernel, labels):
        return _nll((hidden @ kernel)[:, :-1], labels[:, 1:]).mean()

    def compiled(fun):
        shardings = NamedSharding(devices, P()), (args[0].sharding, args[1].sharding)
        return (
            jax.jit(jax.value_and_grad(fun, (0, 1)), out_shardings=shardings).lower(*args).compile()
        )

    ours, plain = compiled(jaxops.chunk(loss, max_bytes=2**20)), compiled(loss)
    assert (
        0 < cost(ours.as_text(), "gpu").bytes_sent <= 1.01 * cost(plain.as_text(), "gpu").bytes_sent
    )
    assert (
        ours.memory_analysis().temp_size_in_bytes < plain.memory_analysis().temp_size_in_bytes / 3
    )
