from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import linear_cross_entropy, softmax_cross_entropy
from tests.helpers import close, inf, nan, normal, run, run_in_float64
from tests.table import head_cross_entropy

for_each_form = pytest.mark.parametrize("reduction", ["none", "sum"])


def _reduced(fun, reduction):
    return fun if reduction == "none" else lambda *args: fun(*args).sum()


@pytest.mark.full
@for_each_form
@pytest.mark.parametrize(("classes", "chunk_size"), [(50_257, None), (23, 1), (23, 4), (23, 99)])
def test_sizes_that_no_chunk_divides(rng, reduction, classes, chunk_size):
    hidden, kernel = normal(rng, 3, 7, 6), normal(rng, 6, classes)
    labels = np.append(rng.integers(classes, size=19), [0, classes - 1]).reshape(3, 7)
    ours = partial(linear_cross_entropy, labels=labels, reduction=reduction, chunk_size=chunk_size)
    stock = _reduced(partial(head_cross_entropy, labels=labels), reduction)
    close(run(ours, hidden, kernel), run_in_float64(stock, hidden, kernel), 1e-4, 2e-5)


@pytest.mark.full
@for_each_form
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_bias_of_minus_infinity_masks_classes(rng, reduction, softcap):
    hidden, kernel, bias = normal(rng, 5, 4), normal(rng, 4, 6), normal(rng, 6)
    labels = np.array([0, 5, 2, 3, 3])
    options = {"softcap": softcap, "label_smoothing": 0.1, "z_loss": 0.01}

    def padded(hidden, kernel, bias):  # whole chunks are masked, the first among them
        kernel = jnp.pad(kernel, [(0, 0), (4, 3)], constant_values=1)
        bias = jnp.pad(bias, (4, 3), constant_values=-inf)
        return linear_cross_entropy(
            hidden, kernel, labels + 4, bias=bias, reduction=reduction, chunk_size=3, **options
        )

    stock = _reduced(lambda h, w, b: head_cross_entropy(h, w, labels, b, **options), reduction)
    close(run(padded, hidden, kernel, bias), run(stock, hidden, kernel, bias), 1e-4, 1e-5)


@pytest.mark.full
@for_each_form
def test_half_precision_accumulates_in_float32(rng, reduction, half):
    hidden, kernel = normal(rng, 300, 16, dtype=half), normal(rng, 16, 200, dtype=half)
    labels = rng.integers(200, size=300)
    ours = partial(linear_cross_entropy, labels=labels, reduction=reduction, chunk_size=8)
    y, *grads = run(ours, hidden, kernel)
    exact = run_in_float64(
        _reduced(partial(head_cross_entropy, labels=labels), reduction), hidden, kernel
    )
    close(y, exact[0], atol=2e-5)
    close(grads, tuple(exact[1:]), float(jnp.finfo(half).eps) / 2 + 1e-5, 2e-5)


@for_each_form
def test_one_token_and_huge_logits(reduction):
    hidden, kernel = np.float32([1e10, 1]), np.float32([[1e10, -1e10, 0], [0, 0, 1]])
    ours = partial(linear_cross_entropy, labels=1, reduction=reduction, chunk_size=1)
    close(
        run(ours, hidden, kernel), run(lambda h, w: softmax_cross_entropy(h @ w, 1), hidden, kernel)
    )


@pytest.mark.full
@pytest.mark.parametrize("features", [1, 4])  # with many tokens for them, and with few
def test_a_weight_of_zero_cancels_an_infinite_loss(features):
    def loss(hidden, weights, reduction):
        options = {"bias": [0, 0, -inf], "weights": weights, "reduction": reduction}
        return linear_cross_entropy(hidden, np.zeros((features, 3)), [0, 2], **options)

    hidden = np.ones((2, features), np.float32)
    found = run(partial(loss, reduction="sum"), hidden, [3, 0], g=1)
    close(found, (3 * np.log(2), 0 * hidden, [np.log(2), inf]))
    close(
        run(partial(loss, reduction="mean"), hidden, [3, 0], g=1), (np.log(2), 0 * hidden, [0, inf])
    )
    close(loss(hidden, [0, 0], "mean"), 0)


def test_a_transposed_kernel_is_pointed_out():
    with pytest.raises(ValueError, match=r"`kernel` must have shape \(4, vocabulary\).*transpose"):
        linear_cross_entropy(np.ones((2, 4)), np.ones((9, 4)), [0, 1])


@pytest.mark.full
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_label_out_of_range_with_a_weight_of_zero_is_left_out(rng, reduction):
    hidden, kernel = normal(rng, 4, 3), normal(rng, 3, 5)
    labels, weights = np.array([1, -100, 4, 5]), np.float32([2, 0, 0, 0])
    selected = np.array([True, False, True, False])

    def ours(hidden, kernel, weights):
        return linear_cross_entropy(hidden, kernel, labels, weights=weights, reduction=reduction)

    def stock(hidden, kernel, weights):
        losses = selected * weights * head_cross_entropy(hidden, kernel, labels * selected)
        return losses if reduction == "none" else losses.sum() / (selected * weights).sum()

    expected = run_in_float64(stock, hidden, kernel, weights)
    close(run(ours, np.where(selected[:, None], hidden, nan), kernel, weights), expected)
    close(ours(hidden, kernel, weights), expected[0])
    assert expected[3][2] != 0  # with a valid label, a weight of 0 has a gradient
    with pytest.raises(ValueError, match="`labels` must lie in"):
        ours(hidden, kernel, weights + 1)


def test_a_float_mask_is_pointed_to_weights():
    with pytest.raises(TypeError, match=r"`where` must be an array of booleans.*`weights=`"):
        linear_cross_entropy(np.eye(2), np.eye(2), [0, 1], where=[1.0, 0.0])
