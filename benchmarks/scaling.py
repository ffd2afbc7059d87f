"""The temporary memory of `linear_cross_entropy` as tokens and vocabulary grow.

It is compiled for the CPU and never run. A GPU would tune the largest, of 50 GB, by running it.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.cases import Case, projection_shapes
from benchmarks.jax_entrants import value_and_vjp

_FACTORS = [(1, 1), (10, 1), (1, 10), (10, 10)]


def scaling(case: Case) -> list[dict[str, Any]]:
    rows = []
    for more_tokens, more_classes in _FACTORS:
        tokens, classes = 4096 * more_tokens, 32_768 * more_classes
        shapes = projection_shapes(tokens, 256, classes)
        args = list(map(jax.ShapeDtypeStruct, shapes, (np.float32, np.float32, np.int32)))
        row = {"case": case.name, "tokens": tokens, "classes": classes}
        for name, fun in (("jaxops", case.ours), ("stock", case.stock)):
            step = jax.jit(partial(value_and_vjp, fun, case.learned))
            with jax.default_device(jax.devices("cpu")[0]):
                compiled = step.lower(jax.eval_shape(fun, *args), *args).compile()
            analysis = compiled.memory_analysis()
            row[name] = analysis and analysis.temp_size_in_bytes
        rows.append(row)
    return rows
