"""The options and the training loop of the examples that compare jaxops with stock JAX."""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import model_files
import numpy as np
import optax
import text_files
from flax import nnx
from tqdm import tqdm

import jaxops.nnx

VERSIONS = ("jaxops", "stock")


def options(description, model="distilbert/distilgpt2"):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--model",
        default=model,
        help=f"a model like {model} on Hugging Face, or a folder with its config.json, "
        "model.safetensors and tokenizer.json",
    )
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--rate", type=float, default=5e-5, help="AdamW's learning rate")
    return parser


def prepare(parser, load):
    """The arguments, the model, and for each step sequences of `length + 1` tokens."""
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be positive")

    text, model = text_files.read_text(args.text), load(args.model)
    tokenizer = model_files.find(args.model, "tokenizer.json")
    tokens = text_files.tokenize(text, tokenizer, model.vocabulary)
    if (longest := min(len(tokens) - 1, model.longest)) < args.length:
        parser.error(f"this text and model allow a --length of at most {max(longest, 0)}")
    starts = np.random.default_rng(0).integers(
        len(tokens) - args.length, size=(args.steps, args.batch)
    )
    return args, model, tokens[starts[..., None] + np.arange(args.length + 1)]


def response_masks(args):
    """For each step and sequence, which labels count. The first 40 to 80% are a prompt."""
    prompts = np.random.default_rng(0).uniform(0.4, 0.8, (args.steps, args.batch, 1))
    return np.arange(args.length) >= np.floor(prompts * args.length)


class Run(NamedTuple):
    model: nnx.Module
    losses: np.ndarray
    seconds: float
    temporary_bytes: int


def whole_batch(loss, params, batch):
    return jax.value_and_grad(loss)(params, batch)


def train(version, loss, model, batches, rate, learned=nnx.Param, gradient=whole_batch):
    model = jaxops.nnx.convert(model) if version == "jaxops" else model
    structure, params, frozen = nnx.split(model, learned, ...)
    optimizer = optax.adamw(rate)
    params = jax.tree.map(jax.numpy.array, params)
    state, losses, seconds = optimizer.init(params), [], []

    def step(params, state, frozen, batch):
        def of_params(params, batch):
            return loss(version, nnx.merge(structure, params, frozen), batch)

        value, grads = gradient(of_params, params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*shardings, None))
    compiled = step.lower(params, state, frozen, batches[0]).compile()
    for batch in tqdm(batches, version, unit="step"):
        start = time.perf_counter()
        params, state, value = jax.block_until_ready(compiled(params, state, frozen, batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return Run(nnx.merge(structure, params, frozen), np.array(losses), np.median(seconds), scratch)


def compare(loss, model, batches, rate, *, precision="highest", tolerance=1e-3, **options):
    """Trains on `loss(version, model, batch)` in both versions, and exits unless they agree.

    The highest precision lets them agree closely on accelerators too. Returns the model that was
    trained with jaxops.
    """
    with jax.default_matmul_precision(precision):
        ours, stock = runs = [train(v, loss, model, batches, rate, **options) for v in VERSIONS]
    print("step  jaxops loss  stock loss")
    for i, pair in enumerate(zip(ours.losses, stock.losses, strict=True), 1):
        print("{:4}  {:11.5f}  {:10.5f}".format(i, *pair))
    for version, (*_, seconds, scratch) in zip(VERSIONS, runs, strict=True):
        print(f"{version}: {seconds:.2f} s and {scratch / 2**20:.0f} MiB of temporaries for a step")
    if not np.abs(ours.losses - stock.losses).max() <= tolerance:
        sys.exit(f"the losses differ by more than {tolerance}")
    return ours.model
