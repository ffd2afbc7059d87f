import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxops
from tests.frameworks.training import check_training, mean_loss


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
            return mean_loss(jax.vmap(lambda x: model(x, ours))(x), labels, ours)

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


def test_equinox():
    check_training(_train_equinox)
