"""Keeps the modules of earlier releases importable, for the programs and pickles that name them."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = {
    "_autodiff": "forward_mode",
    "activations": "elu log_sigmoid selu sigmoid silu softsign swiglu",
    "arithmetic": "maximum minimum safe_sqrt sqrt",
    "batch_normalization": (
        "BatchStats batch_norm batch_norm_inference fold_batch_norm update_running_stats"
    ),
    "cross_entropy": "softmax_cross_entropy",
    "directions": "cosine_similarity normalize",
    "distances": "l1_distance l2_distance squared_distance",
    "divergences": "softmax_entropy softmax_kl_divergence",
    "linear_loss": "linear_cross_entropy",
    "losses": "binary_log_loss pairwise_rank_loss sigmoid_binary_cross_entropy sigmoid_loss",
    "normalization": "layer_norm rms_norm",
    "norms": "l1_norm l2_norm squared_norm",
    "pairwise": "cdist",
    "probabilities": "log_softmax logsumexp softmax",
    "shapes": "broadcast_dynamic_shape",
    "statistics": "std",
    "updates": "clip_by_global_norm global_norm l2_sgd_update",
}


def install(package: ModuleType) -> None:
    """Gives `package` each of the modules, filled with its own objects of those names."""
    for name, members in MODULES.items():
        module = importlib.util.module_from_spec(ModuleSpec(f"{package.__name__}.{name}", None))
        contents = {member: getattr(package, member) for member in members.split()}
        vars(module).update(contents, __all__=list(contents))
        sys.modules[module.__name__] = module
        # `linear_loss` is also a function, which then has to stand in for its module.
        vars(vars(package).setdefault(name, module)).update(contents, __all__=list(contents))
