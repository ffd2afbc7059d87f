"""Writes pytorch.json, so that the tests can compare with PyTorch without installing it."""

import itertools
import json
from pathlib import Path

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


record = {
    "version": torch.__version__,
    "cross_entropy": list(cross_entropies()),
    "running_statistics": running_statistics(),
}
Path(__file__).with_name("pytorch.json").write_text(json.dumps(record, default=torch.Tensor.tolist))
