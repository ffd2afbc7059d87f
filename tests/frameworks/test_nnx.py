import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.frameworks.training import check_training, mean_loss
from tests.helpers import close, for_each

# Flax 0.12.12 imports a private name that JAX 0.12.2 no longer has.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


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
        loss, grads = nnx.value_and_grad(lambda model: mean_loss(model(x), labels, ours))(model)
        optimizer.update(model, grads)
        return loss

    return [step(model, optimizer, *batch) for batch in batches], nnx.state(model)


def test_flax_nnx():
    check_training(_train_flax)


@for_each()
def test_a_param_works_like_its_array(op):
    params = {name: nnx.Param(jnp.asarray(x)) for name, x in op.inputs().items()}
    close(jax.tree.leaves(nnx.jit(lambda params: op(params))(params))[0], op.expected[0])
