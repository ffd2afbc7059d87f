"""What is raced: each op beside the best form that a user of stock JAX would write.

A row of the table becomes a case by itself: matrices for the op's required arguments, against the
row's reference. This file adds the stronger forms and the other shapes that some ops need,
and `chunked.py` the fused losses.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from tests.table import OPS, Op, draw, matern, through_eigh, through_svd

Function = Callable[..., Any]
Size = tuple[int, int]
#: With `None` for the generator, inputs are only their shapes.
Rng = np.random.Generator | None

#: Most ops take a matrix of this shape, reduced or normalised along its rows.
SIZES = {"256": (16, 16), "64K": (256, 256), "16M": (4096, 4096), "32M": (8192, 4096)}
#: At this size the fused losses are those of real language models.
REAL = "32M"
#: The groups of the ops that make one pass or a few over their input.
OF_ONE_OP = ("elementwise", "norm", "layer", "softmax")
#: The rival that is a second good way to write the case in stock JAX.
OTHER_STOCK = "other stock"


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    #: The arguments. Floats are cast to the dtype of the run.
    inputs: Callable[[Any, Size], list[Any]]
    ours: Function
    stock: Function
    #: How many leading arguments get a gradient.
    learned: int = 1
    #: Other forms in JAX, by name.
    rivals: dict[str, Function] = field(default_factory=dict)
    #: The form that gives the truth in float64, if `stock` does not.
    exact: Function | None = None
    #: For a case on a mesh, its axes and the `PartitionSpec` of each argument.
    mesh: jax.sharding.AbstractMesh | None = None
    specs: tuple[jax.P, ...] = ()
    #: Whether its time depends on a mask in its inputs.
    masked: bool = False

    @property
    def op(self) -> str:
        """The op that is raced. The name may add a variant in brackets."""
        return self.name.partition("[")[0]


def floats(rng: Rng, shape: tuple[int, ...], domain: str = "real", first: bool = True) -> Any:
    if rng is None:
        return jax.ShapeDtypeStruct(shape, np.float32)
    return np.float32(draw(rng, shape, domain, first=first))


def labels(rng: Rng, shape: tuple[int, ...], classes: int) -> Any:
    if rng is None:
        return jax.ShapeDtypeStruct(shape, np.int32)
    return rng.integers(classes, size=shape, dtype=np.int32)


def _from_row(op: Op) -> Case:
    parameters = inspect.signature(getattr(jaxops, op.name)).parameters
    required = [name for name in op.args if parameters[name].default is inspect.Parameter.empty]
    given = [name for name in required if op.axes(name)]
    scalars = {name: 1.0 for name in required if name not in given}
    defaults = {name: parameters[name].default for name in op.args if name not in required}

    def inputs(rng: Rng, size: Size) -> list[Any]:
        return [floats(rng, size, op.domain(name), name == op.data) for name in given]

    def ours(*arrays: Any) -> Any:
        return op({**dict(zip(given, arrays, strict=True)), **scalars})

    def stock(*arrays: Any) -> Any:
        return op.stock({**dict(zip(given, arrays, strict=True)), **scalars, **defaults})

    group = "elementwise" if op.out == "bf" and op.guarded and "axis" not in parameters else "norm"
    group = "softmax" if "softmax" in op.name or op.name == "logsumexp" else group
    return Case(op.name, group, inputs, ours, stock, len(set(given) - {"targets"}))


def _with_vectors(count: int, rng: Rng, size: Size) -> list[Any]:
    return [floats(rng, size), *(floats(rng, size[1:], "around_one") for _ in range(count))]


def _image_shape(size: Size, channel_axis: int) -> tuple[int, ...]:
    """64 images of 64 × 64 at the large sizes, with 64 or 128 channels."""
    n = round(size[1] ** 0.5)
    return tuple(np.insert([n, n, n], channel_axis, size[0] // n).tolist())


def _images(count: int, axis: int, rng: Rng, size: Size) -> list[Any]:
    shape = _image_shape(size, axis)
    return [
        floats(rng, shape),
        *(floats(rng, (shape[axis],), "around_one") for _ in range(count)),
    ]


def _with_labels(axis: int, rng: Rng, size: Size) -> list[Any]:
    shape = _image_shape(size, axis) if axis == 1 else size
    return [floats(rng, shape), labels(rng, tuple(np.delete(shape, axis).tolist()), shape[axis])]


def _points(rng: Rng, size: Size, *, narrow: bool = False, duplicates: bool = False) -> list[Any]:
    """Two sets of 1024 × 512 at the large sizes, or of 1024 × 128 if `narrow`."""
    shape = (size[1] // 4, max(4, size[1] // (32 if narrow else 8)))
    a, b = floats(rng, shape), floats(rng, shape, first=False)
    if duplicates and rng is not None:
        b[::100] = a[::100]
    return [a, b]


def _flax(layer: nn.Module, x: Any, scale: Any, bias: Any = None) -> Any:
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x)


def flax_batch_norm(axis: int, x: Any, scale: Any, bias: Any, *stored: Any) -> Any:
    mean, variance = stored or (jnp.zeros_like(scale), jnp.ones_like(scale))
    variables = {
        "params": {"scale": scale, "bias": bias},
        "batch_stats": {"mean": mean, "var": variance},
    }
    return nn.BatchNorm(bool(stored), axis).apply(variables, x, mutable="batch_stats")[0]


def _gram(a: Any, b: Any) -> Any:
    return jnp.maximum((a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * a @ b.T, 0)


def _root(x: Any, floor: float = 0.0) -> Any:
    return jnp.where(x > floor, jnp.sqrt(jnp.where(x > floor, x, 1)), 0)


def gram_distances(a: Any, b: Any) -> Any:
    return _root(_gram(a, b))


def _gram_cosine(a: Any, b: Any) -> Any:
    a, b = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
    return 1 - a @ b.T


def _entropy(x: Any) -> Any:
    return -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1)


def stock_kl(p: Any, q: Any) -> Any:
    return (jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))).sum(-1)


def stock_js(p: Any, q: Any) -> Any:
    p, q = jax.nn.softmax(p), jax.nn.softmax(q)
    m = (p + q) / 2
    return (p * jnp.log(p / m) + q * jnp.log(q / m)).sum(-1) / 2


def _log_loss(p: Any, t: Any) -> Any:
    p = jnp.clip(p, 1e-7, 1 - 1e-7)
    return -t * jnp.log(p) - (1 - t) * jnp.log1p(-p)


def _cdist(name: str, stock: Function, **shape: bool) -> Case:
    ours = partial(jaxops.cdist, metric=name.partition(",")[0])
    exact = (lambda a, b: _root(_gram(a, b), 1e-9)) if stock is gram_distances else None
    return Case(f"cdist[{name}]", "chunked", partial(_points, **shape), ours, stock, 2, exact=exact)


def cross_entropy_by_comparison(logits: Any, targets: Any, axis: int = -1) -> Any:
    """On accelerators this is faster and leaner than optax's form, which gathers."""
    x = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    classes = jax.lax.broadcasted_iota(targets.dtype, x.shape, axis % x.ndim)
    at_label = jnp.where(classes == jnp.expand_dims(targets, axis), x, 0).sum(axis)
    return jax.nn.logsumexp(x, axis) - at_label


def _cross_entropy(name: str, axis: int) -> Case:
    forms = (jaxops.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
    ours, stock = (partial(form, axis=axis) for form in forms)
    inputs, other = partial(_with_labels, axis), partial(cross_entropy_by_comparison, axis=axis)
    return Case(
        f"softmax_cross_entropy{name}", "softmax", inputs, ours, stock, 1, {OTHER_STOCK: other}
    )


def _batch_norm(layout: str, axis: int) -> Case:
    def ours(*args: Any) -> Any:
        return jaxops.batch_norm(*args, channel_axis=axis)[0]

    stock = partial(flax_batch_norm, axis)
    return Case(f"batch_norm[{layout}]", "layer", partial(_images, 2, axis), ours, stock, 3)


def _group_norm(layout: str, axis: int) -> Case:
    def ours(x: Any, *affine: Any) -> Any:
        return jaxops.group_norm(x, *affine, groups=x.shape[axis] // 2, channel_axis=axis)

    def stock(x: Any, scale: Any, bias: Any) -> Any:
        if axis == 3:
            return _flax(nn.GroupNorm(None, 2, 1e-5), x, scale, bias)
        z = jax.nn.standardize(x.reshape(len(x), x.shape[1] // 2, -1)).reshape(x.shape)
        return z * scale[:, None, None] + bias[:, None, None]

    return Case(f"group_norm[{layout}]", "layer", partial(_images, 2, axis), ours, stock, 3)


def _table_and_ids(rng: Rng, size: Size) -> list[Any]:
    rows = 8 * size[0]
    return [floats(rng, (rows, size[1] // 8)), labels(rng, (rows // 2,), rows)]


def _matrices(rng: Rng, size: Size) -> list[Any]:
    """256 positive definite matrices of 32 × 32 at the large sizes, with distinct eigenvalues."""
    n = max(2, size[1] // 128)
    noise = floats(rng, (size[1] // 16, n, n))
    return [noise if rng is None else np.diag(np.linspace(1, 2, n)) + (noise + noise.mT) / (16 * n)]


def _in_float32(fun: Function, a: Any) -> Any:
    """JAX decomposes no matrix in half precision."""
    return fun(a.astype(jnp.promote_types(a.dtype, jnp.float32))).astype(a.dtype)


def _matern(radial: Function, squared: Any, scale: Any) -> Any:
    return radial(lambda r: matern(r / scale.astype(r.dtype)), squared)


def _squares_and_scale(rng: Rng, size: Size) -> list[Any]:
    squared = floats(rng, size)
    return [squared if rng is None else squared**2, np.array(0.75)]


#: Forms that beat the row's reference, which is written for all parameters and for float64.
_STRONGER: dict[str, Function] = {
    "safe_sqrt": _root,
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "log_diff_exp": lambda a, b: a + jax.nn.log1mexp(a - b),
    "std": partial(jnp.std, axis=-1),
    "binary_log_loss": _log_loss,
    "sigmoid_binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "softmax_entropy": _entropy,
    "softmax_kl_divergence": stock_kl,
    "softmax_js_divergence": stock_js,
}

# fmt: off
_OWN_SHAPES = [
    Case("l2_sgd_update", "elementwise", lambda rng, size: [floats(rng, size) for _ in range(2)],
         lambda x, g: jaxops.l2_sgd_update(x, g, 0.1, 0.01), lambda x, g: -0.1 * g - 0.01 * x, 2),
    Case("layer_norm", "layer", partial(_with_vectors, 2), jaxops.layer_norm,
         partial(_flax, nn.LayerNorm(1e-5)), 3),
    Case("rms_norm", "layer", partial(_with_vectors, 1), jaxops.rms_norm,
         partial(_flax, nn.RMSNorm()), 2),
    _batch_norm("NCHW", 1),
    _batch_norm("NHWC", 3),
    _group_norm("NCHW", 1),
    _group_norm("NHWC", 3),
    Case("embed", "layer", _table_and_ids, jaxops.embed,
         lambda table, ids: jnp.take(table.astype(jnp.promote_types(table.dtype, jnp.float32)),
                                     ids, 0).astype(table.dtype)),
    Case("radial", "elementwise", _squares_and_scale, partial(_matern, jaxops.radial),
         partial(_matern, lambda fun, squared: fun(jnp.sqrt(squared))), 2),
    Case("gelu", "elementwise", lambda rng, size: [floats(rng, size)], jaxops.gelu, jax.nn.gelu),
    Case("gelu[exact]", "elementwise", lambda rng, size: [floats(rng, size)],
         partial(jaxops.gelu, approximate=False), partial(jax.nn.gelu, approximate=False)),
    Case("batch_norm_inference", "layer", partial(_images, 4, 1), jaxops.batch_norm_inference,
         partial(flax_batch_norm, 1), 3),
    _cross_entropy("", -1),
    _cross_entropy("[axis 0]", 0),
    _cross_entropy("[NCHW]", 1),
    _cdist("euclidean", gram_distances),
    _cdist("euclidean, 1% duplicates", gram_distances, duplicates=True),
    _cdist("sqeuclidean", _gram),
    _cdist("cityblock", lambda a, b: jnp.abs(a[:, None] - b).sum(-1), narrow=True),
    _cdist("cosine", _gram_cosine),
    Case("matrix_function", "matrix", _matrices, partial(jaxops.matrix_function, jnp.sqrt),
         partial(_in_float32, partial(through_eigh, jnp.sqrt))),
    Case("polar", "matrix", _matrices, jaxops.polar, partial(_in_float32, through_svd)),
]
# fmt: on

_COVERED = {case.op for case in _OWN_SHAPES}
_COVERED |= {op.name for op in OPS if "chunk_size" in op.options}
_ROWS = [_from_row(op) for op in OPS if op.has_rule and op.raced and op.name not in _COVERED]
CASES = _OWN_SHAPES + [replace(c, stock=_STRONGER.get(c.name, c.stock)) for c in _ROWS]
