"""Ordinary models at sizes that are only compiled, for the promises of `chunk` about memory."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks import budgets


def _floats(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def _unwrapped(model):
    return partial(model.loss, lambda block: block), model.args


def head(tokens, features, classes):
    def loss(params, labels):
        logits = params[0] @ params[1].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    params = _floats((tokens, features), (classes, features))
    return loss, [params, jax.ShapeDtypeStruct((tokens,), jnp.int32)]


def mlp(rows, *widths):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.square(x).mean()

    return loss, [_floats(*pairwise(widths)), *_floats((rows, widths[0]))]


def _chamfer(x, y):
    squares = ((x[:, None] - y) ** 2).sum(-1)
    return squares.min(0).mean() + squares.min(1).mean()


def _convolutional(kernels, x):
    for kernel in kernels:
        x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME")
        x = jax.nn.relu(jax.nn.standardize(x, (0, 2, 3)))
    return x.mean((2, 3)).std()


def _recurrent(weights, xs):
    def step(state, x):
        return jnp.tanh(state @ weights[0] + x @ weights[1]), None

    return lax.scan(step, jnp.zeros((xs.shape[1], len(weights[0]))), xs)[0].sum()


def _fourier(c, t):
    return jnp.tanh(jnp.sin(t[..., None] * jnp.arange(len(c))) @ c).mean(1)


#: Each is a function, and its arguments. The first argument is differentiated.
MODELS = {
    "a head": head(8192, 256, 16_384),
    "a head with few tokens": head(2048, 2560, 32_768),
    "a head with very few tokens": head(256, 4096, 131_072),
    "a wide MLP": mlp(32_768, 256, 4096, 256),
    "a narrow MLP": mlp(131_072, 512, 768, 768, 512),
    "an MLP with few rows": mlp(2048, 4096, 16_384, 4096),
    "an MLP that widens in steps": mlp(65_536, 16, 64, 256, 1024, 256, 16),
    "entry by entry": (lambda x: jnp.sin(jnp.exp(x) * jnp.tanh(x)).sum(), _floats((8192, 8192))),
    "a sum that XLA fuses": (lambda x, y: (x[:, None] * y).sum(), _floats((16_384,), (16_384,))),
    "distances": (_chamfer, _floats((8192, 3), (8192, 3))),
    "a sort of everything": (lambda x: jnp.sort((x @ x.T).ravel())[-9], _floats((8192, 8))),
    "a recurrent network": (_recurrent, [_floats((64, 64), (4, 64)), *_floats((128, 16_384, 4))]),
    "batch norm": (
        _convolutional,
        [_floats((64, 3, 3, 3), *[(64, 64, 3, 3)] * 5), *_floats((256, 3, 56, 56))],
    ),
    "many batch norms": (
        _convolutional,
        [_floats((64, 3, 3, 3), *[(64, 64, 3, 3)] * 15), *_floats((256, 3, 56, 56))],
    ),
    "a decoder": _unwrapped(budgets.decoder(jnp.float32, 2, 512, (4, 2048), 16_384)),
    "a decoder in a scan": _unwrapped(
        budgets.decoder(jnp.float32, 4, 512, (4, 2048), 16_384, scanned=True)
    ),
    "a Jacobian": (_fourier, _floats((1024,), (2048, 256))),
}
