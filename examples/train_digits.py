"""Trains a small network on scikit-learn's digits, in float32 and in bfloat16.

One jitted step holds batch norm, an activation, a log loss, a distance with the rank loss, and
the SGD update. The parameters stay in float32; the activations take the dtype of the images.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxops

WIDTHS, CLASSES, BATCH = (64, 128, 64), 10, 64


def initialise(key):
    *keys, last = jax.random.split(key, len(WIDTHS))
    draw = jax.nn.initializers.lecun_normal()
    layers = [
        {"kernel": draw(key, (m, n)), "scale": jnp.ones(n), "bias": jnp.zeros(n)}
        for key, m, n in zip(keys, WIDTHS[:-1], WIDTHS[1:], strict=True)
    ]
    head = {"kernel": draw(last, (WIDTHS[-1], CLASSES)), "bias": jnp.zeros(CLASSES)}
    return {"layers": layers, "head": head}, [(jnp.zeros(n), jnp.ones(n)) for n in WIDTHS[1:]]


def network(params, running, x, training):
    """The logits, the last features, and the new running statistics."""
    updated = []
    for layer, statistics in zip(params["layers"], running, strict=True):
        x = x @ layer["kernel"].astype(x.dtype)
        if training:
            x, batch = jaxops.batch_norm(x, layer["scale"], layer["bias"])
            updated.append(jaxops.update_running_stats(*statistics, batch, decay=0.9))
        else:
            x = jaxops.batch_norm_inference(x, layer["scale"], layer["bias"], *statistics)
        x = jaxops.silu(x)
    head = jax.tree.map(lambda p: p.astype(x.dtype), params["head"])
    return x @ head["kernel"] + head["bias"], x, updated


def loss(params, running, images, labels):
    logits, features, running = network(params, running, images, training=True)
    targets = jax.nn.one_hot(labels, CLASSES)
    log_loss = jaxops.sigmoid_binary_cross_entropy(logits, targets).sum(-1).mean()

    # Each image should lie nearer to those of its digit than to the others. The diagonal holds
    # distances of exactly 0, whose gradient is NaN with `jnp.linalg.norm`.
    distances = jaxops.l2_distance(features[:, None], features[None], axis=-1)
    same = labels[:, None] == labels[None]
    triplets = same[:, :, None] & ~same[:, None, :]
    rank_loss = jaxops.pairwise_rank_loss(
        -distances[:, :, None], -distances[:, None, :], where=triplets, reduction="mean"
    )
    return log_loss + rank_loss, running


@jax.jit
def step(params, running, images, labels, rate):
    (value, running), grads = jax.value_and_grad(loss, has_aux=True)(
        params, running, images, labels
    )
    update = jaxops.l2_sgd_update(params, grads, rate, weight_decay=1e-4)
    return jax.tree.map(jnp.add, params, update), running, value


def train(images, labels, epochs, seed):
    params, running = initialise(jax.random.key(seed))
    rng, batches = np.random.default_rng(seed), len(labels) // BATCH
    progress = trange(epochs, desc=images.dtype.name, unit="epoch")
    for epoch in progress:
        rate = 0.5 * (1 - epoch / epochs)
        for rows in rng.permutation(len(labels))[: batches * BATCH].reshape(batches, BATCH):
            params, running, value = step(params, running, images[rows], labels[rows], rate)
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)
    return params, running


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images / 16, labels, test_size=0.25, random_state=args.seed, stratify=labels
    )
    for dtype in (jnp.float32, jnp.bfloat16):
        model = train(train_images.astype(dtype), train_labels, args.epochs, args.seed)
        logits, _, _ = network(*model, jnp.asarray(test_images, dtype), training=False)
        accuracy = (logits.argmax(-1) == test_labels).mean()
        print(f"{np.dtype(dtype).name} held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
