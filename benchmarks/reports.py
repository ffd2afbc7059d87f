"""How much of the compiler's count `find_memory` explains, and how long it takes.

It fails if the arrays of a report miss that count by 15%, or if a tenth of them have no line.
"""

import argparse
import sys
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import budgets, compilers
from benchmarks.report import table


def _kernel(_: Any, x: Any) -> Any:
    return jnp.exp(-((x[:, None] - x) ** 2).sum(-1)).mean(1).var()


MODELS = {
    "decoder": budgets.decoder(jnp.bfloat16, 2, 512, (4, 2048), 16_384),
    "convolutional network": budgets.resnet(jnp.bfloat16, 3, 64, 128, 56),
    "kernel matrix": budgets.Model(_kernel, [jax.ShapeDtypeStruct((16_384, 3), "float32")]),
    "long scan": budgets.simulation(4096, 256),
}


def shares(report: jaxops.debug.MemoryReport) -> tuple[float, float]:
    """Of the compiler's count: the bytes of all arrays, and of those with a line in the model."""
    arrays = [x for x in report.entries if x.count]
    files = (budgets.__file__, __file__)
    placed = (x.bytes for x in arrays if x.name or x.filename in files)
    return sum(x.bytes for x in arrays) / report.peak_bytes, sum(placed) / report.peak_bytes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reports", description=__doc__)
    parser.add_argument("--target", choices=["cpu", "h100"], default="cpu")
    target = parser.parse_args().target
    device = jax.devices("cpu")[0] if target == "cpu" else compilers.devices(target)[0]
    sharding, rows, passed = jax.sharding.make_single_device_sharding(device), [], True
    for name, model in MODELS.items():
        loss = partial(model.loss, lambda block: block)
        args = jax.tree.map(lambda x: x.update(sharding=sharding), model.args)
        start = time.perf_counter()
        budgets.compiled(loss, args, device)
        middle = time.perf_counter()
        arrays, placed = shares(jaxops.debug.find_memory(jax.value_and_grad(loss), *args))
        ratio = (time.perf_counter() - middle) / (middle - start)
        rows.append([name, f"{arrays:.1%}", f"{placed:.1%}", f"{ratio:.2f}"])
        passed &= abs(arrays - 1) <= 0.15 and placed >= 0.9
    print(table(["model", "in arrays", "with a line", "time, in compilations"], rows))
    return not passed


if __name__ == "__main__":
    sys.exit(main())
