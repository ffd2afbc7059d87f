"""One of two processes that share a training step: `python -m tests.two_processes ADDRESS RANK`.

The vocabulary is split between the processes, and the batch between each one's two devices.
"""

import sys
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import close, mesh, normal
from tests.table import head_cross_entropy


def main(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    devices, rng = mesh(model=2, data=2), np.random.default_rng(0)
    params = {"scale": normal(rng, 6), "kernel": normal(rng, 6, 20)}
    batch = (normal(rng, 8, 6), rng.integers(20, size=8, dtype=np.int32))
    specs = ({"scale": P(), "kernel": P(None, "model")}, P("data"), P("data"))

    @partial(jax.shard_map, mesh=devices, in_specs=specs, out_specs=P())
    def shared_loss(params, x, labels):
        hidden, _ = jaxops.batch_norm(x, params["scale"], axis_name="data")
        loss = jaxops.linear_cross_entropy(
            hidden, params["kernel"], labels, reduction="mean", vocab_axis_name="model"
        )
        return jax.lax.pmean(loss, "data")

    def stock_loss(params, x, labels):
        hidden = jax.nn.standardize(x, 0) * params["scale"]
        return head_cross_entropy(hidden, params["kernel"], labels).mean()

    @jax.jit
    def step(params, *batch):
        loss, grads = jax.value_and_grad(shared_loss)(params, *batch)
        return loss, jaxops.l2_sgd_update(params, grads, 0.5)

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(devices, spec), x.__getitem__)

    found = step(*jax.tree.map(place, (params, *batch), specs))
    loss, grads = jax.jit(jax.value_and_grad(stock_loss))(params, *batch)
    expected = (loss, jax.tree.map(lambda g: -0.5 * g, grads))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        for shard in ours.addressable_shards:
            close(shard.data, np.asarray(theirs)[shard.index], 1e-4, 1e-5)
    print("the step matches one device")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
