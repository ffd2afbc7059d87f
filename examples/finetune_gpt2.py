"""Fine-tunes DistilGPT2 on a text file twice, with jaxops and with stock JAX, and compares."""

import gpt2
import optax

import jaxops


def main():
    args, model, batches = gpt2.prepare(gpt2.options(__doc__))

    def loss(version, model, tokens):
        hidden, kernel = model.output_layer(tokens[:, :-1])
        labels = tokens[:, 1:]
        if version == "jaxops":
            return jaxops.linear_cross_entropy(hidden, kernel, labels, reduction="mean")
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels).mean()

    gpt2.compare(loss, model, batches, args.rate)


if __name__ == "__main__":
    main()
