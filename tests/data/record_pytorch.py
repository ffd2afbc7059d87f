"""Writes pytorch.json, so that the tests can compare with PyTorch without installing it."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn import functional

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def draw(*shape):
    return torch.randn(*shape).round(decimals=2)


def cross_entropies():
    logits, weights = draw(5, 4).requires_grad_(), draw(4).abs() + 0.25
    targets = (torch.tensor([2, -100, 0, 3, 2]), draw(5, 4).softmax(-1))
    for labels, weight, smoothing in itertools.product(targets, (None, weights), (0.0, 0.2)):
        loss = functional.cross_entropy(logits, labels, weight, label_smoothing=smoothing)
        yield {
            "logits": logits,
            "labels": labels,
            "class_weights": weight,
            "label_smoothing": smoothing,
            "mean": loss,
            "gradient": torch.autograd.grad(loss, logits)[0],
        }


def running_statistics():
    layer, batches = torch.nn.BatchNorm1d(3, momentum=0.1), draw(3, 4, 3, 2) * 2 + 1
    for batch in batches:
        layer(batch)
    return {"batches": batches, "mean": layer.running_mean, "variance": layer.running_var}


def migration():
    """The calls in the table of docs/migration.md, and their arguments."""
    x, a, b, w = draw(3, 4, 2), draw(3, 4), draw(3, 4), draw(4, 4)
    given = {"x": x, "a": a, "b": b, "w": w, "h": draw(3, 4), "var": draw(4).abs() + 0.5}
    given |= {name: draw(4) for name in ("mean", "weight", "bias", "offset")}
    given |= {"p": a.softmax(-1), "log_q": b.log_softmax(-1), "matrix": draw(4, 2)}
    given |= {"t": torch.tensor([1, -100, 3]), "pixels": torch.tensor([[1, -100], [0, 3], [2, 2]])}
    v = SimpleNamespace(**given)
    clipped = torch.zeros_like(a, requires_grad=True)
    clipped.grad = a.clone()
    torch.nn.utils.clip_grad_norm_([clipped], 1.0)
    folded = torch.nn.utils.fuse_conv_bn_weights(w, v.offset, v.mean, v.var, 0.1, v.weight, v.bias)
    pole = torch.tensor([1.0, 0.99], dtype=torch.float32)
    return given, {
        "binary_cross_entropy": functional.binary_cross_entropy(*pole),
        "cross_entropy": functional.cross_entropy(x, v.pixels),
        "linear_cross_entropy": functional.linear_cross_entropy(v.h, w, v.t),
        "kl_div": functional.kl_div(v.log_q, v.p, reduction="batchmean"),
        "margin_ranking_loss": functional.margin_ranking_loss(a, b, torch.ones_like(a)),
        "normalize": functional.normalize(x),
        "cosine_similarity": functional.cosine_similarity(x, v.matrix[None]),
        "std": torch.std(x, 1),
        "cdist": torch.cdist(a, b, p=1),
        "batch_norm": functional.batch_norm(x, v.mean, v.var, v.weight, v.bias),
        "batch_norm, training": functional.batch_norm(x, None, None, v.weight, v.bias, True),
        "layer_norm": functional.layer_norm(x, (4, 2), v.matrix, -v.matrix),
        "rms_norm": functional.rms_norm(a.float() / 1000, (4,), v.weight.float()),
        "fused kernel": folded[0],
        "fused bias": folded[1],
        "clip_grad_norm_": clipped.grad,
    }


record = {
    "version": torch.__version__,
    "cross_entropy": list(cross_entropies()),
    "running_statistics": running_statistics(),
    "migration": migration(),
}
Path(__file__).with_name("pytorch.json").write_text(json.dumps(record, default=torch.Tensor.tolist))
