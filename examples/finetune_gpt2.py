"""Fine-tunes DistilGPT2 on a text file twice, with jaxops and with stock JAX, and compares."""

import sys

import gpt2
import optax

import jaxops


def main():
    args, config, params, batches = gpt2.prepare(gpt2.options(__doc__))

    def loss(version, params, tokens):
        hidden, kernel = gpt2.output_layer(version, config, params, tokens[:, :-1])
        labels = tokens[:, 1:]
        if version == "jaxops":
            return jaxops.linear_cross_entropy(hidden, kernel, labels, reduction="mean")
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels).mean()

    if not gpt2.compare(loss, params, batches, args.rate):
        sys.exit(f"the losses differ by more than {gpt2.TOLERANCE}")


if __name__ == "__main__":
    main()
