"""JAX ops with hand-written backward rules that stay finite, accurate and lean."""

from jaxops import plotting as plotting
from jaxops._autodiff import forward_mode
from jaxops.activations import elu, log_sigmoid, selu, sigmoid, silu, softsign, swiglu
from jaxops.arithmetic import maximum, minimum, safe_sqrt, sqrt
from jaxops.batch_normalization import (
    BatchStats,
    batch_norm,
    batch_norm_inference,
    fold_batch_norm,
    update_running_stats,
)
from jaxops.cross_entropy import softmax_cross_entropy
from jaxops.directions import cosine_similarity, normalize
from jaxops.distances import l1_distance, l2_distance, squared_distance
from jaxops.divergences import softmax_entropy, softmax_kl_divergence
from jaxops.linear_loss import linear_cross_entropy
from jaxops.losses import (
    binary_log_loss,
    pairwise_rank_loss,
    sigmoid_binary_cross_entropy,
    sigmoid_loss,
)
from jaxops.normalization import layer_norm, rms_norm
from jaxops.norms import l1_norm, l2_norm, squared_norm
from jaxops.pairwise import cdist
from jaxops.probabilities import log_softmax, logsumexp, softmax
from jaxops.shapes import broadcast_dynamic_shape
from jaxops.statistics import std
from jaxops.updates import clip_by_global_norm, global_norm, l2_sgd_update

__version__ = "0.1.0"

__all__ = [
    "BatchStats",
    "batch_norm",
    "batch_norm_inference",
    "binary_log_loss",
    "broadcast_dynamic_shape",
    "cdist",
    "clip_by_global_norm",
    "cosine_similarity",
    "elu",
    "fold_batch_norm",
    "forward_mode",
    "global_norm",
    "l1_distance",
    "l1_norm",
    "l2_distance",
    "l2_norm",
    "l2_sgd_update",
    "layer_norm",
    "linear_cross_entropy",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "maximum",
    "minimum",
    "normalize",
    "pairwise_rank_loss",
    "rms_norm",
    "safe_sqrt",
    "selu",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "sigmoid_loss",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softmax_entropy",
    "softmax_kl_divergence",
    "softsign",
    "sqrt",
    "squared_distance",
    "squared_norm",
    "std",
    "swiglu",
    "update_running_stats",
]
