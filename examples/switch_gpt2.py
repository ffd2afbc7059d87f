"""Switches a DistilGPT2 in plain NNX to jaxops with one line, and checks that it is the same model.

The logits agree, the losses of a few training steps agree, and the state that the switched model
saves loads into the plain one.
"""

import sys
import tempfile
from pathlib import Path

import gpt2_model
import jax
import optax
import training
from flax import nnx
from safetensors.flax import load_file, save_file

import jaxops.nnx


def check_logits(when, plain, switched, tokens):
    with jax.default_matmul_precision("highest"):
        expected, found = (nnx.jit(type(plain).__call__)(m, tokens) for m in (plain, switched))
    error = abs(found - expected).max() / abs(expected).max()
    print(f"{when}, the logits differ by {error:.1e} of the largest")
    if not error <= 1e-4:
        sys.exit("that is more than 1e-4")


def named_variables(model):
    return {".".join(map(str, path)): v for path, v in nnx.to_flat_state(nnx.state(model))}


def loss(version, model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def main():
    args, plain, batches = training.prepare(training.options(__doc__), gpt2_model.load)
    tokens = batches[0, :, :-1]

    switched = jaxops.nnx.convert(plain)
    check_logits("before training", plain, switched, tokens)

    trained = training.compare(loss, plain, batches, args.rate)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "state.safetensors"
        save_file({name: v[...] for name, v in named_variables(trained).items()}, file)
        stored = load_file(file)
    for name, variable in named_variables(plain).items():
        variable[...] = stored[name]
    check_logits("with the saved state in the plain model", plain, trained, tokens)


if __name__ == "__main__":
    main()
