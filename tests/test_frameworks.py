"""Models that call these ops follow the same models on Flax's and Equinox's own layers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import jaxops
from tests.helpers import close

STEPS = 40


@pytest.fixture(scope="module")
def batches():
    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).integers(len(labels), size=(STEPS, 64))
    return list(zip(np.float32(images / 16)[rows], labels[rows], strict=True))


def _loss(logits, labels, ours):
    if ours:
        return jaxops.softmax_cross_entropy(logits, labels, reduction="mean")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _check(train, batches):
    (ours, our_state), (stock, stock_state) = train(batches, True), train(batches, False)
    close(ours, stock, 1e-4)
    close(jax.tree.leaves(our_state), tuple(jax.tree.leaves(stock_state)), 1e-3, 1e-5)
    assert ours[-1] < ours[0] / 3


class FlaxNet(nnx.Module):
    def __init__(self, ours, rngs):
        self.ours = ours
        self.first = nnx.Linear(64, 32, use_bias=False, rngs=rngs)
        self.batch = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.second = nnx.Linear(32, 32, rngs=rngs)
        self.layer = nnx.LayerNorm(32, epsilon=1e-5, rngs=rngs)
        self.rms = nnx.RMSNorm(32, rngs=rngs)
        self.last = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, x):
        if not self.ours:
            x = self.second(nnx.silu(self.batch(self.first(x))))
            return self.last(self.rms(nnx.elu(self.layer(x))))
        batch = self.batch
        x, stats = jaxops.batch_norm(self.first(x), batch.scale[...], batch.bias[...])
        batch.mean[...], batch.var[...] = jaxops.update_running_stats(
            batch.mean[...], batch.var[...], stats, decay=0.9
        )
        x = self.second(jaxops.silu(x))
        x = jaxops.layer_norm(x, self.layer.scale[...], self.layer.bias[...])
        return self.last(jaxops.rms_norm(jaxops.elu(x), self.rms.scale[...]))


def _train_flax(batches, ours):
    model = FlaxNet(ours, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, labels):
        loss, grads = nnx.value_and_grad(lambda model: _loss(model(x), labels, ours))(model)
        optimizer.update(model, grads)
        return loss

    return [step(model, optimizer, *batch) for batch in batches], nnx.state(model)


def test_flax_nnx(batches):
    _check(_train_flax, batches)


class EquinoxNet(eqx.Module):
    first: eqx.nn.Linear
    layer: eqx.nn.LayerNorm
    rms: eqx.nn.RMSNorm
    last: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key)
        self.first = eqx.nn.Linear(64, 64, key=keys[0])
        self.layer = eqx.nn.LayerNorm(64)
        self.rms = eqx.nn.RMSNorm(32, eps=1e-6, use_bias=False)
        self.last = eqx.nn.Linear(32, 10, key=keys[1])

    def __call__(self, x, ours):
        if ours:
            x = jaxops.layer_norm(self.first(x), self.layer.weight, self.layer.bias)
            return self.last(jaxops.rms_norm(jaxops.swiglu(*jnp.split(x, 2)), self.rms.weight))
        gate, up = jnp.split(self.layer(self.first(x)), 2)
        return self.last(self.rms(jax.nn.silu(gate) * up))


def _train_equinox(batches, ours):
    model, optimizer = EquinoxNet(jax.random.key(0)), optax.sgd(0.05, momentum=0.9)
    state, losses = optimizer.init(model), []

    @eqx.filter_jit
    def step(model, state, x, labels):
        def loss(model):
            return _loss(jax.vmap(lambda x: model(x, ours))(x), labels, ours)

        value, grads = eqx.filter_value_and_grad(loss)(model)
        if ours:
            grads = jaxops.clip_by_global_norm(grads, 2.0)
        else:
            grads, _ = optax.clip_by_global_norm(2.0).update(grads, ())
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, value

    for batch in batches:
        model, state, loss = step(model, state, *batch)
        losses.append(loss)
    return losses, model


def test_equinox(batches):
    _check(_train_equinox, batches)
