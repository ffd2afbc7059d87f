"""Fine-tunes DistilGPT2 on a text file twice, with jaxops and with stock JAX, and compares."""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path

import jax
import model_files
import numpy as np
import optax
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxops

TOLERANCE = 1e-3


def our_loss(hidden, embedding, labels):
    return jaxops.linear_cross_entropy(hidden, embedding.T, labels, reduction="mean")


def stock_loss(hidden, embedding, labels):
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ embedding.T, labels).mean()


def stock_layer_norm(x, scale, bias, epsilon):
    return jax.nn.standardize(x, epsilon=epsilon) * scale + bias


VERSIONS = {"jaxops": (jaxops.layer_norm, our_loss), "stock": (stock_layer_norm, stock_loss)}


def gpt2_loss(version, config, params, tokens):
    layer_norm, loss = VERSIONS[version]

    def norm(name, x):
        scale, bias = params[f"{name}.weight"], params[f"{name}.bias"]
        return layer_norm(x, scale, bias, epsilon=config["layer_norm_epsilon"])

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    x = params["wte.weight"][inputs] + params["wpe.weight"][: inputs.shape[1]]
    for block in (f"h.{i}" for i in range(config["n_layer"])):
        heads = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        heads = heads.reshape(*inputs.shape, 3, config["n_head"], -1)
        mixed = jax.nn.dot_product_attention(*(heads[:, :, i] for i in range(3)), is_causal=True)
        x += dense(f"{block}.attn.c_proj", mixed.reshape(x.shape))
        wide = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", wide)
    return loss(norm("ln_f", x), params["wte.weight"], labels)


def finetune(version, config, params, batches, rate):
    """The loss of each step, the median seconds of a step, and its temporary bytes."""
    optimizer = optax.adamw(rate)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(partial(gpt2_loss, version, config))(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = jax.tree.map(jax.numpy.array, params)
    state, losses, seconds = optimizer.init(params), [], []
    compiled = step.lower(params, state, batches[0]).compile()
    for tokens in tqdm(batches, version, unit="step"):
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(compiled(params, state, tokens))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    return np.array(losses), np.median(seconds), compiled.memory_analysis().temp_size_in_bytes


def load(model):
    config = json.loads(model_files.find(model, "config.json").read_text())
    weights = load_file(model_files.find(model, "model.safetensors"))
    params = {k.removeprefix("transformer."): w for k, w in weights.items() if w.ndim in (1, 2)}
    tokenizer = Tokenizer.from_file(str(model_files.find(model, "tokenizer.json")))
    return config, params, tokenizer.compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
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
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be positive")

    config, params, tokenizer = load(args.model)
    tokens = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8")).ids, np.int32)
    if (longest := min(len(tokens) - 1, config["n_positions"])) < args.length:
        parser.error(f"this text and model allow a --length of at most {max(longest, 0)}")
    starts = np.random.default_rng(0).integers(
        len(tokens) - args.length, size=(args.steps, args.batch)
    )
    batches = tokens[starts[..., None] + np.arange(args.length + 1)]

    with jax.default_matmul_precision("highest"):  # so that the two agree on accelerators too
        runs = {
            version: finetune(version, config, params, batches, args.rate) for version in VERSIONS
        }
    ours, stock = runs["jaxops"][0], runs["stock"][0]
    print("step  jaxops loss  stock loss")
    for i, pair in enumerate(zip(ours, stock, strict=True), 1):
        print("{:4}  {:11.5f}  {:10.5f}".format(i, *pair))
    for version, (_, seconds, scratch) in runs.items():
        print(f"{version}: {seconds:.2f} s and {scratch / 2**20:.0f} MiB of temporaries for a step")
    if not np.abs(ours - stock).max() <= TOLERANCE:
        sys.exit(f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
