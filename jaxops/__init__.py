"""JAX ops with hand-written backward rules that stay finite, accurate and lean."""

from jaxops._autodiff import forward_mode
from jaxops.activations import elu, log_sigmoid, selu, sigmoid, silu, softsign
from jaxops.arithmetic import maximum, minimum, safe_sqrt, sqrt
from jaxops.batch_normalization import batch_norm_inference
from jaxops.distances import l1_distance, l2_distance, squared_distance
from jaxops.losses import binary_log_loss, pairwise_rank_loss, sigmoid_binary_cross_entropy, sigmoid_loss
from jaxops.norms import l1_norm, l2_norm, squared_norm
from jaxops.shapes import broadcast_dynamic_shape
from jaxops.updates import l2_sgd_update

__version__ = "0.1.0"

__all__ = [
    "batch_norm_inference",
    "binary_log_loss",
    "broadcast_dynamic_shape",
    "elu",
    "forward_mode",
    "l1_distance",
    "l1_norm",
    "l2_distance",
    "l2_norm",
    "l2_sgd_update",
    "log_sigmoid",
    "maximum",
    "minimum",
    "pairwise_rank_loss",
    "safe_sqrt",
    "selu",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "sigmoid_loss",
    "silu",
    "softsign",
    "sqrt",
    "squared_distance",
    "squared_norm",
]
