"""Wraps two losses of Tunix in `jaxops.chunk`, and edits neither them nor its Llama.

It checks the losses and every gradient against the plain functions, and prints the memory of both.
The model is small and random, so nothing is downloaded.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

import jaxops


def small_llama(classes):
    sizes = {"num_layers": 2, "embed_dim": 64, "hidden_dim": 128, "vocab_size": classes}
    heads = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 16}
    config = llama.ModelConfig(
        **sizes, **heads, rope_theta=10_000, norm_eps=1e-5, weight_tying=True
    )
    rngs = nnx.Rngs(0)
    model = llama.Llama3(config, rngs=rngs)
    # Tunix starts its MLPs at zero, where they would have no gradient to compare.
    nnx.update(model, jax.tree.map(lambda x: x + rngs.normal(x.shape) / 16, nnx.state(model)))
    return model


def losses(model, tokens):
    """Tunix's own loss functions, each with its arguments after the model."""
    present = jnp.ones(tokens.shape, bool)
    layout = utils.build_positions_from_mask(present), utils.make_causal_attn_mask(present)
    config = peft_trainer.TrainingConfig(eval_every_n_steps=1)
    fine_tuning = peft_trainer.PeftTrainer(model, optax.sgd(0.1), config).loss_fn

    # The second half of each sequence is its response, where the reference model guesses.
    pairs, length = len(tokens) // 2, tokens.shape[1] // 2
    reference = jnp.full(pairs, -length * jnp.log(model.config.vocab_size))
    example = dpo_trainer.TrainExample(
        tokens, *layout, reference, reference, present[:, -length:], length
    )
    return {
        "fine-tuning": (fine_tuning, (tokens, present, *layout)),
        "DPO": (dpo_trainer.dpo_loss_fn, (example,)),
    }


def measure(loss, model, args):
    """The loss, its gradients, and the bytes of temporaries that they take."""
    structure, params = nnx.split(model)

    def of_params(params, args):
        return loss(nnx.merge(structure, params), *args).primary_loss.compute()

    step = jax.jit(jax.value_and_grad(of_params)).lower(params, args).compile()
    return *step(params, args), step.memory_analysis().temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=512, help="tokens in each of four sequences")
    parser.add_argument("--classes", type=int, default=32_000, help="the size of the vocabulary")
    parser.add_argument("--max-bytes", type=int, default=2**24, help="as in jaxops.chunk")
    options = parser.parse_args()
    if min(options.length, options.classes, options.max_bytes) < 2:
        parser.error("--length, --classes and --max-bytes must be at least 2")

    jax.config.update("jax_default_matmul_precision", "highest")  # so that the two agree closely
    model = small_llama(options.classes)
    tokens = jax.random.randint(jax.random.key(0), (4, options.length), 0, options.classes)
    for name, (loss, args) in losses(model, tokens).items():
        value, grads, plain = measure(loss, model, args)
        ours, our_grads, chunked = measure(
            jaxops.chunk(loss, max_bytes=options.max_bytes), model, args
        )
        errors = jax.tree.map(
            lambda a, b: jnp.linalg.norm(a - b) / jnp.linalg.norm(b), our_grads, grads
        )
        error = jnp.stack(jax.tree.leaves(errors)).max()
        print(f"{name}: loss {ours:.5f} for {value:.5f}, and gradients within {error:.0e}")
        print(f"{name}: {chunked / 2**20:.0f} MiB of temporaries, for {plain / 2**20:.0f} plainly")
        if not (error < 1e-3 and jnp.allclose(ours, value, 1e-3)):
            sys.exit("the two differ by more than 1e-3")


if __name__ == "__main__":
    main()
