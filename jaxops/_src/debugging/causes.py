"""Says in plain words what an event was, and what cures it."""

import numpy as np

from jaxops._src.debugging.places import Source
from jaxops._src.debugging.trails import Event, Trail

_BY_ZERO = ("div", "rem")
_POLES = ("log", "log1p", "rsqrt", "atanh", "lgamma", "digamma", "erf_inv", "pow", "integer_pow")

#: What the line called, and the cure. The first match counts.
AT_THE_EDGE = {
    "cholesky": "The matrix must be positive definite: add a small multiple of the identity.",
    "eigh": "The gradient of eigenvectors needs distinct eigenvalues. For a root, a log or another "
    "function of the matrix, take `jaxops.matrix_function`, and for the values alone `eigvalsh`.",
    "svd": "The gradient of singular vectors needs distinct singular values. For `U·Vᵀ` or the "
    "nearest rotation, take `jaxops.polar`, and for the values alone `svdvals`.",
    "std": "`jaxops.std` has gradient 0 for constants.",
    "cosine_similarity": "`jaxops.cosine_similarity` gives 0 for a zero vector.",
    "norm": "`jaxops.l2_norm` and `jaxops.l2_distance` have gradient 0 at zero.",
    "acos": "For the angle between two vectors, `jaxops.angle` is accurate at both ends.",
    "sqrt": "`jaxops.safe_sqrt` is 0 with gradient 0 from 0 down. For a norm or a spread, take "
    "`jaxops.l2_norm` or `jaxops.std`.",
    "rsqrt": "`jaxops.normalize` gives 0 for a zero vector, and `jaxops.rms_norm` has an epsilon.",
    "xlogy": "`jaxops.xlogy` has gradient 0 by its second argument where the first is 0.",
    "log": "For `p·log(p)` at 0, take `jaxops.xlogy`. From logits, take `jaxops.log_softmax`, "
    "`jaxops.log_sigmoid` or `jaxops.softmax_entropy`.",
    "div": "To divide a vector by its length, take `jaxops.normalize`. Otherwise replace the "
    "divisor, as in `a / jnp.where(b == 0, 1, b)`.",
}
#: The same where a zero cotangent met the slope, which these ops allow without `guard`.
UNDER_A_WHERE = {
    "sqrt": "`jaxops.sqrt` is safe under a `where`.",
    "log": "`jaxops.log` is safe under a `where`.",
    "pow": "`jaxops.power` is safe under a `where`.",
}
OVERFLOWS = {
    "gelu": "`jaxops.gelu` does not overflow.",
    "norm": "`jaxops.l2_norm` rescales its squares.",
    "exp": "`jaxops.logsumexp`, `jaxops.softmax`, `jaxops.softplus` and `jaxops.sigmoid` take no "
    "large exponential. Mask an exponent before `exp`, not after.",
}
OTHERS = {
    "guard": "Wrap what you differentiate in `jaxops.guard`, as in `jax.grad(jaxops.guard(loss))`.",
    "pole": "Keep the input away from this point, or mask it as well as the result, as in "
    "`jnp.where(ok, f(jnp.where(ok, x, 2)), 0)`.",
    "masked row": "`jaxops.softmax`, `jaxops.log_softmax` and `jaxops.logsumexp` allow such a row.",
    "mask": "Select with `jnp.where(mask, x, 0)`, and do not multiply by the mask.",
    "index": "Check or clip the indices.",
    "float16": "float16 ends at 65504: compute in float32, as jaxops does, or in bfloat16.",
    "fused": "Fused steps round differently. Clamp what must not round to below 0 or above 1.",
}


def _number(x: object) -> str:
    return f"{x:.6g}".replace("nan", "NaN") if isinstance(x, float | complex) else str(x)


def _computation(event: Event) -> str:
    operands = ", ".join(map(_number, event.operands))
    return f"{event.primitive}({operands}) = {_number(event.result.item())}"


def _matching(table: dict[str, str], names: frozenset[str]) -> str | None:
    return next((cure for name, cure in table.items() if name in names), None)


def _is_overflow(event: Event) -> bool:
    operands = event.operands
    at_pole = (event.primitive in _BY_ZERO and operands[1] == 0) or (
        event.primitive in _POLES and (operands[0] == 0 or "pow" not in event.primitive)
    )
    return bool(np.isinf(event.result)) and not at_pole


def _joined(*sentences: str | None) -> str | None:
    return " ".join(filter(None, sentences)) or None


def _given(event: Event) -> str:
    result = _number(event.result.item())
    if event.primitive == "constant":
        return f"A constant of the program holds {result}"
    entry = f" at index {event.index}" if event.index else ""
    return f"The input `{event.name}` already holds {result}{entry}"


def explain_meeting(origin: Event, meeting: Event) -> tuple[str, str | None]:
    """The cause and the cure, for a given NaN or inf that only a zero cotangent spreads."""
    cause = f"{_given(origin)}, which the value leaves out. But a zero cotangent meets it here"
    return f"{cause}: {_computation(meeting)}.", OTHERS["guard"]


def explain(
    trail: Trail, source: Source, *, backward: bool, meeting: Event | None
) -> tuple[str, str | None]:
    """The cause and the cure. If `guard` cures it, `meeting` is the first product it spoils."""
    if meeting is None:
        return _explain(trail, source, backward, by_zero=False)
    by_zero = 0 in meeting.operands[: 1 if meeting.primitive == "div" else 2]
    cause, cure = _explain(trail, source, backward, by_zero)
    zero = "The cotangent there is 0, as after a `where`," if by_zero else "It meets a zero,"
    cause = f"{cause} {zero} and JAX does not let that cancel a NaN or inf."
    return cause, _joined(OTHERS["guard"], cure)


def _explain(trail: Trail, source: Source, backward: bool, by_zero: bool) -> tuple[str, str | None]:
    event = trail.culprit
    called = source.called if backward else source.called | {event.primitive}
    if event.primitive == "input":
        return f"{_given(event)}.", None
    if source.op and event.primitive in ("constant", "div") and np.isnan(event.result):
        cause = f"`{source.op}` gives NaN for input outside its domain"
        return f"{cause}, such as a label or id out of range.", None
    if event.primitive == "constant":
        return f"{_given(event)}, and reaches the output.", None
    if event is not trail.origin:
        cause = f"{_computation(event)}, from the {_number(trail.origin.result.item())} of a mask."
        if np.isinf(np.array(event.operands, complex)).all():
            return f"{cause} A whole row is masked.", OTHERS["masked row"]
        return cause, OTHERS["mask"]
    if event.primitive in ("gather", "dynamic_slice"):
        return "An index is out of range, and JAX fills in NaN.", OTHERS["index"]

    later = "" if trail.to_nan is None else f" It becomes NaN in {_computation(trail.to_nan)}."
    if _is_overflow(event):
        wider = OTHERS["float16"] if event.result.dtype == np.float16 else None
        cure = _joined(wider, _matching(OVERFLOWS, called | {event.primitive}))
        return f"An overflow of {event.result.dtype}: {_computation(event)}.{later}", cure

    known = next((name for name in AT_THE_EDGE if name in called), None)
    cure = AT_THE_EDGE.get(known or "")
    if by_zero and known in (None, *UNDER_A_WHERE, "div"):
        cure = _matching(UNDER_A_WHERE, called)
    if cure and f"`{source.op}`" in cure:  # the line calls it already
        cure = None
    cause = "The result is infinite" if np.isinf(event.result) else "The result is undefined"
    if backward:
        cause = f"The slope of `{source.function}` is not finite here"
        cure = cure if by_zero else cure or OTHERS["pole"]
    return f"{cause}: {_computation(event)}.{later}", cure
