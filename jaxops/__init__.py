"""JAX ops with hand-written backward rules that stay finite, accurate and lean."""

import importlib as _importlib
import typing as _typing

from jaxops import debug as debug
from jaxops import plotting as plotting
from jaxops import rules as rules
from jaxops import testing as testing
from jaxops._src.chunk.transform import chunk
from jaxops._src.core.rule import forward_mode
from jaxops._src.fused_losses.contrastive import sigmoid_contrastive_loss, softmax_contrastive_loss
from jaxops._src.fused_losses.distillation import linear_distillation_loss
from jaxops._src.fused_losses.linear_cross_entropy import linear_cross_entropy
from jaxops._src.fused_losses.linear_loss import linear_loss
from jaxops._src.fused_losses.token_stats import TokenStats, linear_token_stats
from jaxops._src.guard.transform import guard
from jaxops._src.ops.activations import (
    elu,
    log_sigmoid,
    mish,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    swiglu,
    tanh,
)
from jaxops._src.ops.arithmetic import maximum, minimum, safe_sqrt, sqrt
from jaxops._src.ops.embedding import embed
from jaxops._src.ops.gelu import geglu, gelu
from jaxops._src.ops.geometry.angle import angle
from jaxops._src.ops.geometry.cdist import cdist
from jaxops._src.ops.geometry.directions import cosine_similarity, normalize
from jaxops._src.ops.geometry.distances import l1_distance, l2_distance, squared_distance
from jaxops._src.ops.geometry.norms import l1_norm, l2_norm, squared_norm
from jaxops._src.ops.geometry.radial import radial
from jaxops._src.ops.geometry.std import std
from jaxops._src.ops.layers.batch_norm import (
    BatchStats,
    batch_norm,
    batch_norm_inference,
    fold_batch_norm,
    update_running_stats,
)
from jaxops._src.ops.layers.group_norm import group_norm
from jaxops._src.ops.layers.layer_norm import layer_norm, rms_norm
from jaxops._src.ops.logarithms import log, log_cosh, log_diff_exp, power, xlogy
from jaxops._src.ops.losses.binary import (
    binary_log_loss,
    sigmoid_binary_cross_entropy,
    sigmoid_loss,
)
from jaxops._src.ops.losses.cross_entropy import softmax_cross_entropy
from jaxops._src.ops.losses.divergences import (
    softmax_entropy,
    softmax_js_divergence,
    softmax_kl_divergence,
)
from jaxops._src.ops.losses.ranking import pairwise_rank_loss
from jaxops._src.ops.matrices.matrix_function import matrix_function
from jaxops._src.ops.matrices.polar import polar
from jaxops._src.ops.shapes import broadcast_dynamic_shape
from jaxops._src.ops.sinc import sinc
from jaxops._src.ops.softmax import log_softmax, logsumexp, softmax
from jaxops._src.ops.trees import clip_by_global_norm, global_norm, l2_sgd_update

__version__ = "0.3.0"

__all__ = [
    "BatchStats",
    "TokenStats",
    "angle",
    "batch_norm",
    "batch_norm_inference",
    "binary_log_loss",
    "broadcast_dynamic_shape",
    "cdist",
    "chunk",
    "clip_by_global_norm",
    "cosine_similarity",
    "elu",
    "embed",
    "fold_batch_norm",
    "forward_mode",
    "geglu",
    "gelu",
    "global_norm",
    "group_norm",
    "guard",
    "l1_distance",
    "l1_norm",
    "l2_distance",
    "l2_norm",
    "l2_sgd_update",
    "layer_norm",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_loss",
    "linear_token_stats",
    "log",
    "log_cosh",
    "log_diff_exp",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "matrix_function",
    "maximum",
    "minimum",
    "mish",
    "normalize",
    "pairwise_rank_loss",
    "polar",
    "power",
    "radial",
    "rms_norm",
    "safe_sqrt",
    "selu",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "sigmoid_contrastive_loss",
    "sigmoid_loss",
    "silu",
    "sinc",
    "softmax",
    "softmax_contrastive_loss",
    "softmax_cross_entropy",
    "softmax_entropy",
    "softmax_js_divergence",
    "softmax_kl_divergence",
    "softplus",
    "softsign",
    "sqrt",
    "squared_distance",
    "squared_norm",
    "std",
    "swiglu",
    "tanh",
    "update_running_stats",
    "xlogy",
]

if not _typing.TYPE_CHECKING:  # a type checker would accept every name

    def __getattr__(name: str) -> object:
        """Imports a framework's module when it is first used."""
        if name in ("equinox", "linen", "nnx", "optax"):
            return _importlib.import_module(f"jaxops.{name}")
        raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
