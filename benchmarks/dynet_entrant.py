"""DyNet, on the ops that came from it. Importing this module fails if it is not installed.

DyNet runs on one thread, in float32. Each call copies the inputs into its graph, and its backward
starts from a scalar, so it also pays for a dot product with the cotangent.
"""

from typing import Any

import dynet_config
import numpy as np

from benchmarks.cases import Function
from benchmarks.entrant import Entrant, Problem

dynet_config.set(mem="1024,1024,8,256", random_seed=1)

import dynet as dy  # noqa: E402  (it reads its configuration on import)

FORMS: dict[str, Function] = {
    "sqrt": dy.sqrt,
    "maximum": dy.bmax,
    "minimum": dy.bmin,
    "sigmoid": dy.logistic,
    "log_sigmoid": dy.log_sigmoid,
    "softsign": dy.softsign,
    "elu": dy.elu,
    "selu": dy.selu,
    "silu": dy.silu,
    "binary_log_loss": dy.binary_log_loss,
    "pairwise_rank_loss": dy.pairwise_rank_loss,
    "squared_norm": dy.squared_norm,
    "l2_norm": dy.l2_norm,
    "squared_distance": dy.squared_distance,
    "l1_distance": dy.l1_distance,
}


def entrant(problem: Problem) -> Entrant | None:
    case = problem.case
    if case.name not in FORMS or problem.dtype != "float32":
        return None
    dy.renew_cg()
    # A norm takes each row as one element of a batch; the other ops take one long vector.
    summed = case.name in ("binary_log_loss", "l1_distance")  # these take no batch, and sum all
    batch = len(problem.args[0]) if case.group == "norm" and not summed else 1

    def node(x: Any) -> Any:
        if batch > 1:
            return dy.inputTensor(np.asarray(x).reshape(batch, -1).T, batched=True)
        return dy.inputTensor(np.ravel(x))

    inputs, g = [node(x) for x in problem.args], node(problem.cotangent)
    # The rank loss wants its scores in a row.
    rows = [dy.reshape(x, (1, problem.cotangent.size)) for x in inputs if "rank" in case.name]
    y = FORMS[case.name](*rows or inputs)
    loss = y if summed else dy.sum_batches(dy.dot_product(dy.reshape(y, g.dim()[0]), g))

    def forward() -> None:
        y.forward(recalculate=True)

    def both() -> None:
        loss.forward(recalculate=True)
        loss.backward(full=True)

    def results() -> list[Any]:
        both()
        grads = [x.gradient().T for x in inputs[: case.learned]]
        if summed:
            weights = np.asarray(problem.cotangent).reshape(len(problem.cotangent), -1)
            grads = [x.reshape(problem.args[0].shape) * weights for x in grads]
        return [y.npvalue(), *grads]

    return Entrant({"forward": forward, "vjp": both}, results)
