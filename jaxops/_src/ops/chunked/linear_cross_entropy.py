"""The output layer of a language model fused with its loss."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import is_static
from jaxops._src.core.rule import compiled, public
from jaxops._src.core.sharding import AxisName, auto_partitioned, layout, may_be_partitioned
from jaxops._src.ops.chunked.projection import Projection
from jaxops._src.ops.chunked.token_walk import chunked_total
from jaxops._src.ops.chunked.vocabulary_walk import chunked_terms
from jaxops._src.ops.losses.class_terms import Factors, check_factors, example_losses
from jaxops._src.ops.losses.labels import index_labels, label_weights
from jaxops._src.ops.losses.reduction import Reduction, check_reduction, reduce_losses

_OP = "linear_cross_entropy"
_TOKENS_PER_CHUNK = 256
_CLASSES_PER_CHUNK = 1024


def _even_size(total: int, limit: int) -> int:
    """The size of the fewest equal chunks of at most `limit` that cover `total`."""
    return max(1, math.ceil(total / max(1, math.ceil(total / limit))))


@compiled
def _linear_cross_entropy(
    p: Projection,
    factors: Factors,
    *,
    labels: Array,
    where: Array | None,
    smooth: bool,
    reduction: str,
    chunk_size: int | None,
    axis_name: AxisName,
) -> Array:
    tokens, classes = p.hidden.shape[:-1], p.kernel.shape[1]
    if p.bias is not None and p.bias.ndim == 0:
        p = p._replace(bias=jnp.broadcast_to(p.bias, (classes,)))
    on_one_device = axis_name is None and not may_be_partitioned(p.hidden, p.kernel)
    if reduction != "none" and on_one_device and is_static(*tokens):
        size = _even_size(math.prod(tokens), chunk_size or _TOKENS_PER_CHUNK)
        options = {"size": size, "smooth": smooth, "mean": reduction == "mean"}
        return chunked_total(p, factors, labels=labels, where=where, **options)

    def per_token(p: Projection, factors: Factors, labels: Array, where: Array | None) -> Array:
        size = _even_size(classes, chunk_size or _CLASSES_PER_CHUNK)
        found = chunked_terms(
            p, labels=labels, where=where, size=size, smooth=smooth, axis_name=axis_name
        )
        weight = label_weights(labels, _vocabulary(p.kernel, axis_name), p.dtype, where)
        return example_losses(found, weight, factors, where=where)

    losses = auto_partitioned(per_token, (p, factors, labels, where), layout(p.hidden)[:-1])
    return reduce_losses(_OP, losses, where, reduction)


def _vocabulary(kernel: Array, axis_name: AxisName) -> int:
    return kernel.shape[1] * (1 if axis_name is None else lax.axis_size(axis_name))


@public
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    reduction: Reduction = "none",
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
) -> Array:
    """`softmax_cross_entropy(hidden @ kernel + bias, labels)`, without holding all logits.

    Temporary memory grows with the tokens plus the vocabulary, not with their product. The
    products accumulate in float32 at least, at JAX's default matmul precision.

    A sum or mean is the faster form: it walks over chunks of tokens, and forms its gradients
    in the forward pass. Per-token losses, sharded operands and symbolic batches walk over
    chunks of the vocabulary, and compute the logits again in the backward pass.

    Args:
        hidden: The last hidden states, of shape `(..., features)`.
        kernel: The output projection, of shape `(features, vocabulary)`.
        labels: Class indices of shape `(...)`, as in `softmax_cross_entropy`.
        bias: One offset for each class; -inf masks a class.
        where: Selects the tokens that count.
        ignore_index: An index whose tokens are left out, as by `where`.
        label_smoothing: The share of the target that is spread evenly over the classes that
            are not masked.
        z_loss: Adds this multiple of `logsumexp(logits)²`.
        softcap: Turns the logits into `softcap·tanh(logits / softcap)`; -inf stays -inf.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected tokens.
        chunk_size: At most this many tokens, or classes, in a chunk. It changes speed, memory
            and rounding only.
        vocab_axis_name: An axis of `shard_map` over which `kernel` and `bias` are split into
            equal, contiguous slices of the vocabulary. Labels count over the whole of it.

    Examples:
        >>> hidden, kernel = jnp.ones((2, 8, 16)), jnp.zeros((16, 50_257))
        >>> labels = jnp.zeros((2, 8), int)
        >>> loss = jaxops.linear_cross_entropy(hidden, kernel, labels, reduction="mean")
        >>> print(f"{loss:.4f} {jnp.log(50_257):.4f}")
        10.8249 10.8249
    """
    h, w = check.real(_OP, "hidden", hidden), check.real(_OP, "kernel", kernel)
    if not check.shape_of(h):
        raise ValueError(f"{_OP}: `hidden` must have shape (..., features), got ()")
    if len(check.shape_of(w)) != 2 or w.shape[0] != h.shape[-1] or w.shape[1] == 0:
        hint = "; transpose it" if check.shape_of(w)[1:] == h.shape[-1:] else ""
        raise ValueError(
            f"{_OP}: `kernel` must have shape ({h.shape[-1]}, vocabulary) for `hidden` of shape "
            f"{h.shape}, got {check.shape_of(w)}{hint}"
        )
    if bias is not None:
        bias = check.parameter(_OP, "bias", bias, w.shape[1:], "one offset for each class")
    if softcap is not None:
        softcap = check.scalar(_OP, "softcap", softcap)
        if isinstance(softcap, float) and not 0 < softcap < math.inf:
            raise ValueError(
                f"{_OP}: `softcap` must be positive and finite, or None, got {softcap}"
            )
    if chunk_size is not None and (chunk_size := check.integer(_OP, "chunk_size", chunk_size)) < 1:
        raise ValueError(f"{_OP}: `chunk_size` must be positive or None, got {chunk_size}")
    axis_name = check.named_axis(_OP, "vocab_axis_name", vocab_axis_name)
    classes = _vocabulary(w, axis_name)
    indices, mask = index_labels(_OP, labels, h.shape[:-1], classes, where, ignore_index)
    return _linear_cross_entropy(
        Projection(h, w, bias, softcap),
        check_factors(_OP, label_smoothing, z_loss),
        labels=indices,
        where=mask,
        smooth=not check.is_plain(label_smoothing, 0),
        reduction=check_reduction(_OP, reduction),
        chunk_size=chunk_size,
        axis_name=axis_name,
    )
