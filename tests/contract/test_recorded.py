"""The outputs recorded from DyNet, NiuTensor, PaddlePaddle and TensorFlow."""

import json
import re
from functools import partial

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, recorded

HAS_SOURCE_RULE = ("l2_norm", "silu", "binary_log_loss")
#: Flagged differences from the mathematics that the default rule keeps on purpose.
KEPT = ("clamped", "returns 0 when p==target", "absolute error below 1e-6")


def _cases(*systems):
    return [case for system in systems for case in recorded(system)["cases"]]


def _each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case['op']}-{case['name']}")


CASES = _cases("dynet", "niutensor", "paddle")


def _array(values):
    return np.array(values, dtype=object).astype(np.float32)  # "inf" and "nan" are strings


def _results(case, **options):
    """Ours and the recorded result, by the name that `defect` gives each."""
    cotangent, op = _array(case["cotangent"]), getattr(jaxops, case["op"])
    if "loss" in case["op"] and cotangent.ndim == 0:
        options["reduction"] = "sum"

    @jax.jit
    def compute(cotangent, *inputs):
        y, pull_back = jax.vjp(partial(op, **case["params"], **options), *inputs)
        return y, pull_back(cotangent)

    y, grads = compute(cotangent, *map(_array, case["inputs"]))
    pairs = {"value": (y, case["value"])}
    for i, pair in enumerate(zip(grads, case["grads"], strict=True)):
        pairs[f"input {i}"] = pair
    return {
        name: (ours, _array(theirs)) for name, (ours, theirs) in pairs.items() if theirs is not None
    }


def _defects(case):
    return dict(clause.split(": ", 1) for clause in (case["defect"] or "").split("; ") if clause)


@pytest.mark.full
@_each(CASES)
def test_the_default_follows_the_source_where_it_is_right(case):
    defects, atol = _defects(case), 1e-5 if case["op"] == "batch_norm_inference" else 1e-6
    for name, (ours, theirs) in _results(case).items():
        if name not in defects or any(reason in defects[name] for reason in KEPT):
            close(ours, theirs, 2e-5, atol)
            continue
        true, index = re.search(r"true ([^ )]+)(?: at (\[.*\]))?\)$", defects[name]).groups()
        found = ours[tuple(json.loads(index or "[]"))] if index else ours.reshape(())
        if np.isfinite(float(true)):
            close(found, float(true), 2e-5, 0)
        else:  # the target's derivative at a pole, which the clamp on p keeps finite
            assert np.isfinite(found)
            assert np.sign(found) == np.sign(float(true))


@pytest.mark.full
@_each([case for case in CASES if case["op"] in HAS_SOURCE_RULE])
def test_the_source_rule_reproduces_every_result(case):
    for ours, theirs in _results(case, rule="source").values():
        close(ours, theirs, 2e-5, 1e-6)


@_each(_cases("broadcast"))
def test_broadcast(case):
    a, b = (np.array(shape, np.int32) for shape in case["inputs"])
    traced = jax.jit(jaxops.broadcast_dynamic_shape)
    if case["value"] != "error" and not case["defect"]:
        equal((jaxops.broadcast_dynamic_shape(a, b), traced(a, b)), (case["value"],) * 2)
        return
    with pytest.raises(ValueError, match=r"^broadcast_dynamic_shape: "):
        jaxops.broadcast_dynamic_shape(a, b)
    if a.ndim == b.ndim == 1:
        equal(traced(a, b), [-1] * max(len(a), len(b)))
