"""GPT-2, its options and its training loop, for the examples that compare jaxops with stock JAX."""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import model_files
import numpy as np
import optax
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxops

TOLERANCE = 1e-3
VERSIONS = ("jaxops", "stock")


def stock_layer_norm(x, scale, bias, epsilon):
    return jax.nn.standardize(x, epsilon=epsilon) * scale + bias


def output_layer(version, config, params, inputs):
    """The last hidden states, and the kernel that would turn them into logits."""
    layer_norm = jaxops.layer_norm if version == "jaxops" else stock_layer_norm

    def norm(name, x):
        scale, bias = params[f"{name}.weight"], params[f"{name}.bias"]
        return layer_norm(x, scale, bias, epsilon=config["layer_norm_epsilon"])

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][inputs] + params["wpe.weight"][: inputs.shape[1]]
    for block in (f"h.{i}" for i in range(config["n_layer"])):
        heads = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        heads = heads.reshape(*inputs.shape, 3, config["n_head"], -1)
        mixed = jax.nn.dot_product_attention(*(heads[:, :, i] for i in range(3)), is_causal=True)
        x += dense(f"{block}.attn.c_proj", mixed.reshape(x.shape))
        wide = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", wide)
    return norm("ln_f", x), params["wte.weight"].T


def load(model):
    """The configuration and the parameters."""
    config = json.loads(model_files.find(model, "config.json").read_text())
    weights = load_file(model_files.find(model, "model.safetensors"))
    params = {k.removeprefix("transformer."): w for k, w in weights.items() if w.ndim in (1, 2)}
    return config, params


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

    config, params = load(args.model)
    tokenizer = Tokenizer.from_file(str(model_files.find(args.model, "tokenizer.json"))).compile()
    tokens = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8")).ids, np.int32)
    if (longest := min(len(tokens) - 1, config["n_positions"])) < args.length:
        parser.error(f"this text and model allow a --length of at most {max(longest, 0)}")
    starts = np.random.default_rng(0).integers(
        len(tokens) - args.length, size=(args.steps, args.batch)
    )
    return args, config, params, tokens[starts[..., None] + np.arange(args.length + 1)]


class Run(NamedTuple):
    losses: np.ndarray
    seconds: float
    temporary_bytes: int


def train(version, loss, params, batches, rate):
    optimizer = optax.adamw(rate)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        value, grads = jax.value_and_grad(partial(loss, version))(params, batch)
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
    return Run(np.array(losses), np.median(seconds), compiled.memory_analysis().temp_size_in_bytes)


def compare(loss, params, batches, rate):
    """Trains on `loss(version, params, batch)` in both versions, and says whether they agree."""
    with jax.default_matmul_precision("highest"):  # so that the two agree on accelerators too
        ours, stock = runs = [train(version, loss, params, batches, rate) for version in VERSIONS]
    print("step  jaxops loss  stock loss")
    for i, pair in enumerate(zip(ours.losses, stock.losses, strict=True), 1):
        print("{:4}  {:11.5f}  {:10.5f}".format(i, *pair))
    for version, (_, seconds, scratch) in zip(VERSIONS, runs, strict=True):
        print(f"{version}: {seconds:.2f} s and {scratch / 2**20:.0f} MiB of temporaries for a step")
    return np.abs(ours.losses - stock.losses).max() <= TOLERANCE
