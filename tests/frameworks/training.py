"""Trains a model on these ops, and its twin on the framework's own layers."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxops
from tests.helpers import close

STEPS = 40


def _batches():
    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).integers(len(labels), size=(STEPS, 64))
    return list(zip(np.float32(images / 16)[rows], labels[rows], strict=True))


def mean_loss(logits, labels, ours):
    if ours:
        return jaxops.softmax_cross_entropy(logits, labels, reduction="mean")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def check_training(train):
    batches = _batches()
    (ours, our_state), (stock, stock_state) = train(batches, True), train(batches, False)
    close(ours, stock, 1e-4)
    close(jax.tree.leaves(our_state), tuple(jax.tree.leaves(stock_state)), 1e-3, 1e-5)
    assert ours[-1] < ours[0] / 3
