"""The output layer of a language model fused with its loss."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public
from jaxops._src.core.sharding import AxisName
from jaxops._src.ops.chunked.chunk import Chunk, Pass
from jaxops._src.ops.chunked.engine import chunked, vocabulary
from jaxops._src.ops.chunked.projection import check_projection
from jaxops._src.ops.chunked.scaling import Scaling, check_scaling, rescale, rescale_backward
from jaxops._src.ops.chunked.token_stats import Beliefs, token_stats
from jaxops._src.ops.losses import class_terms
from jaxops._src.ops.losses.class_terms import Factors, Summary, check_factors
from jaxops._src.ops.losses.labels import index_labels, label_weights
from jaxops._src.ops.losses.reduction import Reduction

_Params = tuple[Scaling, Factors]


@dataclass(frozen=True)
class _CrossEntropy:
    classes: int
    smooth: bool
    with_stats: bool
    reads_columns = False

    @property
    def passes(self) -> list[Pass]:
        beliefs = Beliefs.passes[0]

        def summarize(chunk: Chunk, params: _Params) -> tuple[Summary, Any]:
            x = rescale(chunk.logits, params[0])
            found = class_terms.summarize(x, chunk.positions, x.ndim - 1, smooth=self.smooth)
            return found, beliefs.summarize(chunk, params[0]) if self.with_stats else None

        def merge(a: Any, b: Any) -> tuple[Summary, Any]:
            return class_terms.merge(a[0], b[0]), a[1] and beliefs.merge(a[1], b[1])

        return [Pass(summarize, merge)]

    def _operands(self, whole: Summary, labels: Array, factors: Factors) -> Any:
        weight = label_weights(labels, self.classes, whole.label_logit.dtype, None)
        return class_terms.terms(whole), weight, factors

    def value(self, summary: Any, labels: Array, params: _Params) -> tuple[Array, Any]:
        (whole, beliefs), (scaling, factors) = summary[0], params
        losses = class_terms.combine_terms(*self._operands(whole, labels, factors))
        return losses, beliefs and Beliefs(self.classes).value([beliefs], labels, scaling)

    def backward(self, g: Array, summary: Any, chunk: Chunk, params: _Params) -> tuple[Array, Any]:
        (whole, _), (scaling, factors) = summary[0], params
        operands = self._operands(whole, chunk.labels, factors)
        dterms, _, dfactors = class_terms.combine_terms_backward(g, *operands)
        x = rescale(chunk.logits, scaling)
        dx = class_terms.logits_cotangent(dterms, whole, x, chunk.positions, x.ndim - 1)
        dx, dscaling = rescale_backward(dx, chunk.logits, scaling)
        # These do not depend on the chunk, so only that of the first class counts them.
        dfactors = jax.tree.map(lambda d: jnp.where(chunk.classes[0] == 0, d.sum(), 0), dfactors)
        return dx, (dscaling, dfactors)

    def steepest(self, params: _Params) -> Array:
        return 1 - params[1].label_smoothing


@public
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    reduction: Reduction = "none",
    with_stats: bool = False,
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
) -> Any:
    """`softmax_cross_entropy(hidden @ kernel + bias, labels)`, without holding all logits.

    Temporary memory grows with the tokens plus the vocabulary, not with their product, and
    chunks of masked tokens are skipped. The products accumulate in float32 at least, at JAX's
    default matmul precision.

    A sum or mean of many tokens is the faster form: it forms its gradients in the forward pass.
    The other forms compute the logits again in the backward pass.

    Args:
        hidden: The last hidden states, of shape `(..., features)`.
        kernel: The output projection, of shape `(features, vocabulary)`.
        labels: Class indices of shape `(...)`, as in `softmax_cross_entropy`.
        bias: One offset for each class; -inf masks a class.
        where: Selects the tokens that count.
        ignore_index: An index whose tokens are left out, as by `where`.
        weights: A number for each token, which multiplies its loss and gets its gradient.
        label_smoothing: The share of the target that is spread evenly over the classes that
            are not masked.
        z_loss: Adds this multiple of `logsumexp(logits)²`.
        softcap: Turns the logits into `softcap·tanh(logits / softcap)`; -inf stays -inf.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of the selected
            tokens, or by the sum of their weights.
        with_stats: Returns `(loss, TokenStats)`. The statistics come from the same logits, and
            carry no gradient.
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
    op = "linear_cross_entropy"
    p = check_projection(op, hidden, kernel, bias)
    params = (check_scaling(op, softcap), check_factors(op, label_smoothing, z_loss))
    classes, axis_name = vocabulary(op, p.kernel, vocab_axis_name)
    indices, mask = index_labels(op, labels, p.hidden.shape[:-1], classes, where, ignore_index)
    with_stats = check.flag(op, "with_stats", with_stats)
    loss, stats = chunked(
        op,
        _CrossEntropy(classes, not check.is_plain(label_smoothing, 0), with_stats),
        p,
        params,
        labels=indices,
        where=mask,
        weights=weights,
        reduction=reduction,
        chunk_size=chunk_size,
        axis_name=axis_name,
    )
    return (loss, token_stats(stats)) if with_stats else loss
