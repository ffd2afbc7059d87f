"""Fine-tunes SmolLM2 on a text file twice, with jaxops and with stock JAX, and compares.

It computes in bfloat16, counts no loss on a prompt, adds up the gradients of micro-batches, and
splits both the batch and the parameters over all devices. The head is the embedding's table.
"""

from functools import partial

import jax
import jax.numpy as jnp
import llama_model
import training
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxops


def within(budget, version, model, batch):
    """With a budget, the jaxops version is the stock loss, unchanged, under `chunk`."""
    if budget is None or version != "jaxops":
        return loss(version, model, batch)
    return jaxops.chunk(partial(loss, "stock"), budget=int(budget * 2**20))(model, batch)


def loss(version, model, batch):
    """A micro-batch's share of the mean over all tokens of the step that count."""
    tokens, mask, count = batch
    hidden, kernel = model.output_layer(tokens[:, :-1])
    labels = tokens[:, 1:]
    if version == "jaxops":
        total = jaxops.linear_cross_entropy(hidden, kernel, labels, where=mask, reduction="sum")
    else:
        logits = (hidden @ kernel).astype(jnp.float32)
        at_label = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
        total = (jax.nn.logsumexp(logits, -1) - at_label).sum(where=mask)
    return total / count


def accumulated(loss, params, batch):
    """The loop is outside `grad`. Inside it, each micro-batch would keep a gradient of the head."""
    tokens, mask = batch

    def add(total, micro_batch):
        found = jax.value_and_grad(loss)(params, (*micro_batch, mask.sum()))
        return jax.tree.map(jnp.add, total, found), None

    return jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), (tokens, mask))[0]


def split_over_devices(x):
    """A parameter, with its last axis split if the devices divide it."""
    divides = x.shape[-1] % jax.device_count() == 0
    return jax.device_put(x, P(*[None] * (x.ndim - 1), "data") if divides else P())


def main():
    parser = training.options(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches in a step")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="0 trains everything")
    parser.add_argument("--budget", type=float, metavar="MIB", help="for a micro-batch on a device")
    devices = jax.device_count()
    parser.set_defaults(batch=max(8, 2 * devices), length=256)
    args = parser.parse_args()
    if args.accumulate < 1 or args.lora < 0:
        parser.error("--accumulate must be positive, and --lora must not be negative")
    if args.budget is not None and not 1 <= args.budget < float("inf"):
        parser.error("--budget must be at least 1")
    if args.batch % (args.accumulate * devices):
        parser.error(f"--batch must be a multiple of --accumulate times the {devices} devices")

    args, model, sequences = training.prepare(parser, llama_model.load)
    if args.lora:
        model.add_lora(args.lora)
    with jax.set_mesh(jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))):
        nnx.update(model, jax.tree.map(split_over_devices, nnx.state(model)))
        batches = jax.tree.map(
            lambda x: jax.device_put(x.reshape(args.accumulate, -1, x.shape[-1]), P(None, "data")),
            list(zip(sequences, training.response_masks(args), strict=True)),
        )
        print(f"{devices} × {jax.devices()[0].device_kind}; temporaries are for one device")
        # Stock JAX rounds its logits to bfloat16, so the losses agree to two digits only.
        options = {"precision": None, "tolerance": 0.05, "gradient": accumulated}
        learned = nnx.LoRAParam if args.lora else nnx.Param
        training.compare(
            partial(within, args.budget), model, batches, args.rate, learned=learned, **options
        )


if __name__ == "__main__":
    main()
