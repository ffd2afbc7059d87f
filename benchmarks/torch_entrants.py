"""PyTorch, eager and compiled. Importing this module fails if it is not installed."""

from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.cases import Function
from benchmarks.entrant import Entrant, Problem


def _batch_norm(x: Any, scale: Any, bias: Any) -> Any:
    return F.batch_norm(x, None, None, scale, bias, training=True)


def _linear_loss(reduction: str, hidden: Any, weight: Any, labels: Any) -> Any:
    chunked = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden, weight, labels, reduction=reduction, options=chunked)


# fmt: off
FORMS: dict[str, Function] = {
    "sqrt": torch.sqrt,
    "safe_sqrt": lambda x: torch.sqrt(F.relu(x)),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "sigmoid": torch.sigmoid,
    "log_sigmoid": F.logsigmoid,
    "softsign": F.softsign,
    "elu": F.elu,
    "selu": F.selu,
    "silu": F.silu,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "binary_log_loss": partial(F.binary_cross_entropy, reduction="none"),
    "sigmoid_binary_cross_entropy": partial(F.binary_cross_entropy_with_logits, reduction="none"),
    "sigmoid_loss": lambda x, t: F.mse_loss(torch.sigmoid(x), t, reduction="none") / 2,
    "pairwise_rank_loss": lambda a, b: F.relu(1 - a + b),
    "l2_sgd_update": lambda x, g: torch.add(-0.1 * g, x, alpha=-0.01),
    "squared_norm": lambda x: x.square().sum(-1),
    "l1_norm": partial(torch.linalg.vector_norm, ord=1, dim=-1),
    "l2_norm": partial(torch.linalg.vector_norm, dim=-1),
    "squared_distance": lambda a, b: (a - b).square().sum(-1),
    "l1_distance": lambda a, b: torch.linalg.vector_norm(a - b, 1, -1),
    "l2_distance": lambda a, b: torch.linalg.vector_norm(a - b, 2, -1),
    "normalize": partial(F.normalize, dim=-1),
    "cosine_similarity": partial(F.cosine_similarity, dim=-1),
    "std": partial(torch.std, dim=-1, correction=0),
    "global_norm": torch.linalg.vector_norm,
    "clip_by_global_norm": lambda x: x / torch.linalg.vector_norm(x).clamp(min=1),
    "layer_norm": lambda x, scale, bias: F.layer_norm(x, scale.shape, scale, bias),
    "rms_norm": lambda x, scale: F.rms_norm(x, scale.shape, scale, 1e-6),
    "batch_norm[NCHW]": _batch_norm,
    "batch_norm[NHWC]": lambda x, *v: _batch_norm(x.permute(0, 3, 1, 2), *v).permute(0, 2, 3, 1),
    "batch_norm_inference": lambda x, scale, bias, *stored: F.batch_norm(x, *stored, scale, bias),
    "softmax": partial(F.softmax, dim=-1),
    "log_softmax": partial(F.log_softmax, dim=-1),
    "logsumexp": partial(torch.logsumexp, dim=-1),
    "softmax_entropy": lambda x: -(F.softmax(x, -1) * F.log_softmax(x, -1)).sum(-1),
    "softmax_kl_divergence": lambda p, q: F.kl_div(
        F.log_softmax(q, -1), F.log_softmax(p, -1), reduction="none", log_target=True).sum(-1),
    "softmax_cross_entropy": partial(F.cross_entropy, reduction="none"),
    "cdist[euclidean]": torch.cdist,
    "cdist[cityblock]": partial(torch.cdist, p=1),
    "linear_cross_entropy[mean]": partial(_linear_loss, "mean"),
    "linear_cross_entropy[per token]": partial(_linear_loss, "none"),
}
# fmt: on


def _tensor(x: Any) -> Any:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if x.dtype == np.int32:
        return torch.tensor(np.asarray(x), dtype=torch.int64, device=device)
    return torch.tensor(np.asarray(x, np.float32), device=device).to(getattr(torch, x.dtype.name))


def _ready(result: Any) -> Any:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result


def entrant(problem: Problem, *, compiled: bool) -> Entrant | None:
    case = problem.case
    if case.name not in FORMS or (compiled and case.group == "chunked"):
        return None
    if case.name.startswith("linear") and not hasattr(F, "linear_cross_entropy"):
        raise ImportError("this PyTorch has no linear_cross_entropy")
    if jax.default_backend() != "cpu" and not torch.cuda.is_available():
        raise ImportError("this PyTorch does not run on the device that JAX uses")
    fun, args, g = FORMS[case.name], list(map(_tensor, problem.args)), _tensor(problem.cotangent)
    transposed = case.name.startswith("linear")  # PyTorch stores the kernel the other way round
    if transposed:
        args[1] = args[1].T.contiguous()
    learned = [x.requires_grad_() for x in args[: case.learned]]
    if compiled:
        torch.compiler.reset()
        fun = torch.compile(lambda *args: FORMS[case.name](*args), dynamic=False)

    def forward() -> Any:
        with torch.no_grad():
            return _ready(fun(*args))

    def both() -> list[Any]:
        y = fun(*args)
        return _ready([y, *torch.autograd.grad(y, learned, g.to(y.dtype))])

    def results() -> list[Any]:
        found = [x.detach().float().cpu().numpy() for x in both()]
        return [*found[:2], found[2].T] if transposed else found

    return Entrant({"forward": forward, "vjp": both}, results, spins=True)
