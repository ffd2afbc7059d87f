"""The options and the training loop of the examples that compare jaxops with stock JAX on GPT-2."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpt2_model
import jax
import model_files
import numpy as np
import optax
from flax import nnx
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxops.nnx

TOLERANCE = 1e-3
VERSIONS = ("jaxops", "stock")


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a GPT-2 on Hugging Face, or a folder with its config.json, model.safetensors and "
        "tokenizer.json",
    )
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--rate", type=float, default=5e-5, help="AdamW's learning rate")
    return parser


def prepare(parser):
    """The arguments, the model, and for each step sequences of `length + 1` tokens."""
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be positive")

    model = gpt2_model.load(args.model)
    tokenizer = Tokenizer.from_file(str(model_files.find(args.model, "tokenizer.json"))).compile()
    tokens = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8")).ids, np.int32)
    if (longest := min(len(tokens) - 1, model.wpe.num_embeddings)) < args.length:
        parser.error(f"this text and model allow a --length of at most {max(longest, 0)}")
    starts = np.random.default_rng(0).integers(
        len(tokens) - args.length, size=(args.steps, args.batch)
    )
    return args, model, tokens[starts[..., None] + np.arange(args.length + 1)]


class Run(NamedTuple):
    model: nnx.Module
    losses: np.ndarray
    seconds: float
    temporary_bytes: int


def train(version, loss, model, batches, rate):
    structure, params = nnx.split(jaxops.nnx.convert(model) if version == "jaxops" else model)
    optimizer = optax.adamw(rate)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        value, grads = jax.value_and_grad(
            lambda params: loss(version, nnx.merge(structure, params), batch)
        )(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = jax.tree.map(jax.numpy.array, params)
    state, losses, seconds = optimizer.init(params), [], []
    compiled = step.lower(params, state, batches[0]).compile()
    for batch in tqdm(batches, version, unit="step"):
        start = time.perf_counter()
        params, state, value = jax.block_until_ready(compiled(params, state, batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return Run(nnx.merge(structure, params), np.array(losses), np.median(seconds), scratch)


def compare(loss, model, batches, rate):
    """Trains on `loss(version, model, batch)` in both versions, and exits unless they agree.

    Returns the model that was trained with jaxops.
    """
    with jax.default_matmul_precision("highest"):  # so that the two agree on accelerators too
        ours, stock = runs = [train(version, loss, model, batches, rate) for version in VERSIONS]
    print("step  jaxops loss  stock loss")
    for i, pair in enumerate(zip(ours.losses, stock.losses, strict=True), 1):
        print("{:4}  {:11.5f}  {:10.5f}".format(i, *pair))
    for version, (*_, seconds, scratch) in zip(VERSIONS, runs, strict=True):
        print(f"{version}: {seconds:.2f} s and {scratch / 2**20:.0f} MiB of temporaries for a step")
    if not np.abs(ours.losses - stock.losses).max() <= TOLERANCE:
        sys.exit(f"the losses differ by more than {TOLERANCE}")
    return ours.model
