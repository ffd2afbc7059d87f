"""Says in plain words what an event was, and what cures it."""

import numpy as np

from jaxops._src.debugging.blame import Event, Trail
from jaxops._src.debugging.places import Source

_TRAP = "A zero cotangent, as from a `where` after it, does not cancel such a slope."
_SAFE_INPUT = "Mask the input too, as in `jnp.where(ok, f(jnp.where(ok, x, 1)), 0)`."
_BY_ZERO = ("div", "rem")
_POLES = ("log", "log1p", "rsqrt", "atanh", "lgamma", "digamma", "erf_inv", "pow", "integer_pow")

#: What the line called, and the cure. The first match counts.
_AT_THE_EDGE = {
    "cholesky": "The matrix must be positive definite: add a small multiple of the identity.",
    "eigh": "The gradient of eigenvectors needs distinct eigenvalues. `eigvalsh` does not.",
    "svd": "The gradient of singular vectors needs distinct singular values. `svdvals` does not.",
    "std": "`jaxops.std` has gradient 0 for constants.",
    "cosine_similarity": "`jaxops.cosine_similarity` gives 0 for a zero vector.",
    "norm": "`jaxops.l2_norm` and `jaxops.l2_distance` have gradient 0 at zero.",
    "acos": "For the angle between two vectors, `jaxops.angle` is accurate at both ends.",
    "xlogy": "`jaxops.xlogy` has gradient 0 where its factor is 0.",
    "sqrt": "`jaxops.safe_sqrt` is 0 with gradient 0 from 0 down, and `jaxops.sqrt` is safe under "
    "a `where`. For a norm or a spread, take `jaxops.l2_norm` or `jaxops.std`.",
    "rsqrt": "`jaxops.normalize` gives 0 for a zero vector, and `jaxops.rms_norm` has an epsilon.",
    "log": "`jaxops.log` is safe under a `where`, and `jaxops.xlogy` gives 0 for 0·log(0). From "
    "logits, take `jaxops.log_softmax` or `jaxops.log_sigmoid`.",
    "pow": "`jaxops.power` is safe under a `where`.",
    "div": "To divide a vector by its length, take `jaxops.normalize`. Otherwise guard the "
    "divisor, as in `a / jnp.where(b == 0, 1, b)`.",
}
_OVERFLOWS = {
    "gelu": "`jaxops.gelu` does not overflow.",
    "norm": "`jaxops.l2_norm` rescales its squares.",
    "exp": "`jaxops.logsumexp`, `jaxops.softmax`, `jaxops.softplus` and `jaxops.sigmoid` take no "
    "large exponential. Mask an exponent before `exp`, not after.",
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


def explain(trail: Trail, source: Source, *, backward: bool) -> tuple[str, str | None]:
    """The cause and the cure."""
    event, called = trail.culprit, source.called | {trail.culprit.primitive}
    result = _number(event.result.item())
    cure: str | None
    if event.primitive == "input":
        entry = f" at index {event.index}" if event.index else ""
        return f"The input `{event.name}` already holds {result}{entry}.", None
    if source.op and event.primitive in ("constant", "div") and np.isnan(event.result):
        cause = f"`{source.op}` gives NaN for input outside its domain"
        return f"{cause}, such as a label or id out of range.", None
    if event.primitive == "constant":
        return f"A constant of the program holds {result}, and reaches the output.", None
    if event is not trail.origin:
        cause = f"{_computation(event)}, from the {_number(trail.origin.result.item())} of a mask."
        if np.isinf(np.array(event.operands, complex)).all():
            cure = "`jaxops.softmax`, `jaxops.log_softmax` and `jaxops.logsumexp` allow such a row."
            return f"{cause} A whole row is masked.", cure
        return cause, "Select with `jnp.where(mask, x, 0)`, and do not multiply by the mask."
    if event.primitive in ("gather", "dynamic_slice"):
        return "An index is out of range, and JAX fills in NaN.", "Check or clip the indices."

    later = "" if trail.to_nan is None else f" It becomes NaN in {_computation(trail.to_nan)}."
    if _is_overflow(event):
        cure = _matching(_OVERFLOWS, called)
        if event.result.dtype == np.float16:
            wider = "float16 ends at 65504: compute in float32, as jaxops does, or in bfloat16."
            cure = f"{wider} {cure}" if cure else wider
        return f"An overflow of {event.result.dtype}: {_computation(event)}.{later}", cure

    cure = _matching(_AT_THE_EDGE, called)
    cause = "The result is infinite" if np.isinf(event.result) else "The result is undefined"
    if backward:
        function = next((name for name in _AT_THE_EDGE if name in called), source.function)
        cause = f"The slope of `{function}` is not finite here"
        if trail.is_nan:
            later += " " + _TRAP
        cure = cure or _SAFE_INPUT
    return f"{cause}: {_computation(event)}.{later}", cure
