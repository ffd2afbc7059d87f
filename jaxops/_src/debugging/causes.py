"""Says in plain words what an event was, and what cures it."""

import itertools

import numpy as np

from jaxops._src.debugging.finding import written
from jaxops._src.debugging.nearby import Missed
from jaxops._src.debugging.places import Source, inner_function
from jaxops._src.debugging.trails import Event, Trail

#: A cause and its cure.
Words = tuple[str, str | None]

_BY_ZERO = ("div", "rem")
_POLES = ("log", "log1p", "rsqrt", "atanh", "lgamma", "digamma", "erf_inv", "pow", "integer_pow")

#: The cure for a pole, by a function that the line called. The first match counts.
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
    "log": "For `p·log(p)` at 0, take `jaxops.xlogy`.",
    "div": "To divide a vector by its length, take `jaxops.normalize`. Otherwise replace the "
    "divisor, as in `a / jnp.where(b == 0, 1, b)`.",
}
#: The same where a zero cotangent met the pole, which these ops allow without `guard`.
UNDER_A_WHERE = {
    "sqrt": "`jaxops.sqrt` is safe under a `where`.",
    "log": "`jaxops.log` is safe under a `where`.",
    "pow": "`jaxops.power` is safe under a `where`.",
}
#: What made the zero under a `log`, as the last functions before it.
UNDERFLOWS = {
    "softmax": "From logits, take `jaxops.log_softmax` or `jaxops.softmax_entropy`.",
    "logistic": "From logits, take `jaxops.log_sigmoid`.",
    "erf": "`jax.scipy.special.log_ndtr` gives the logarithm of a normal tail.",
    "exp": "Stay in log space: `jaxops.logsumexp(x, weights=w)` is the logarithm of `Σw·exp(x)`.",
}
#: The same for a difference, of a constant and such a function, or of two.
CANCELLATIONS = {
    "erf, erf": "Take `jaxops.log_diff_exp` of two results of `jax.scipy.special.log_ndtr`.",
    "erf": "`log(1 - ndtr(x))` is `jax.scipy.special.log_ndtr(-x)`.",
    "tanh": "`log(1 - tanh(x)**2)` is `-2 * jaxops.log_cosh(x)`.",
    "logistic": "`log(1 - sigmoid(x))` is `jaxops.log_sigmoid(-x)`.",
    "any": "Give `jaxops.log_diff_exp` the logarithms of the two terms.",
}
#: For a function that is smooth where its formula is not, by what the formula holds.
SINGULAR = {
    "root": "`jaxops.radial(fun, squared)` has the true derivatives of a function of a distance or "
    "an angle. For `sin(t) / t`, give it `jaxops.sinc`.",
    "sin": "`jaxops.sinc(t / jnp.pi)` is `sin(t) / t`, and is smooth at 0.",
    "log": "`jaxops.logsumexp(x, weights=w)` has the true gradient by a weight of 0.",
    "fallback": "Give the fallback the next term of its series, as in "
    "`jnp.where(small, 1 + x / 2, jnp.expm1(x) / jnp.where(small, 1, x))`.",
    "any": "Write a formula that is regular here, or give this one a rule with `jaxops.rules`.",
}
OVERFLOWS = {
    "gelu": "`jaxops.gelu` does not overflow.",
    "norm": "`jaxops.l2_norm` rescales its squares.",
    "exp": "`jaxops.logsumexp`, `jaxops.softmax`, `jaxops.softplus` and `jaxops.sigmoid` take no "
    "large exponential. Mask an exponent before `exp`, not after.",
}
OTHERS = {
    "guard": "Wrap what you differentiate in `jaxops.guard`, as in `jax.grad(jaxops.guard(loss))`.",
    "inner guard": "The loss holds a gradient, so wrap the inner function in `jaxops.guard`, as in "
    "`jax.grad(jaxops.guard({}))`.",
    "pole": "Keep the input away from this point, or mask it as well as the result, as in "
    "`jnp.where(ok, f(jnp.where(ok, x, 2)), 0)`.",
    "masked row": "`jaxops.softmax`, `jaxops.log_softmax` and `jaxops.logsumexp` allow such a row.",
    "mask": "Select with `jnp.where(mask, x, 0)`, and do not multiply by the mask.",
    "infinite": "Put a finite number in the place of the inf, and select the result afterwards.",
    "index": "Check or clip the indices.",
    "float16": "float16 ends at 65504: compute in float32, as jaxops does, or in bfloat16.",
    "fused": "Fused operations round differently. Clamp what must not round to below 0 or above 1.",
}
_CONVENTIONS = [
    *(AT_THE_EDGE[name] for name in AT_THE_EDGE.keys() - {"cholesky", "eigh", "svd"}),
    *UNDER_A_WHERE.values(),
    OTHERS["pole"],
    "`jaxops.guard`",
]
_ROOTS = {"cosine_similarity", "l2_distance", "l2_norm", "norm", "normalize", "rsqrt", "safe_sqrt"}
_ROOTS |= {"cdist", "sqrt", "std"}


def _number(x: object) -> str:
    return f"{x:.6g}".replace("nan", "NaN") if isinstance(x, float | complex) else str(x)


def _computation(event: Event) -> str:
    """The event as a formula, with its operands if one entry of each gives the result."""
    if not event.is_elementwise:
        return f"{event.primitive}(...) = {_number(event.result.item())}"
    exponent = [event.place.eqn.params["y"]] if event.primitive == "integer_pow" else []
    operands = ", ".join(map(_number, (*event.operands, *exponent)))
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
        return f"A constant of the function holds {result}"
    entry = f" at index {event.index}" if event.index else ""
    return f"The input `{event.name}` already holds {result}{entry}"


def guard_cure(meeting: Event) -> str:
    """The cure that says where to put `guard`."""
    inner = inner_function(meeting.place)
    return OTHERS["inner guard"].format(inner) if inner else OTHERS["guard"]


def explain_meeting(origin: Event, meeting: Event) -> Words:
    """The cause and the cure, for a given NaN or inf that only a zero cotangent spreads."""
    cause = f"{_given(origin)}, which the value leaves out. But a zero cotangent meets it here"
    return f"{cause}: {_computation(meeting)}.", guard_cure(meeting)


def explain(trail: Trail, source: Source, *, backward: bool, meeting: Event | None) -> Words:
    """The cause and the cure. If `guard` cures it, `meeting` is the first product it spoils."""
    if meeting is None:
        return _explain(trail, source, backward, by_zero=False)
    by_zero = 0 in meeting.operands[: 1 if meeting.primitive == "div" else 2]
    cause, cure = _explain(trail, source, backward, by_zero)
    after = ", as after a `where`" * any(x.left_out_by == "where" for x in meeting.feeds)
    zero = f"The cotangent there is 0{after}," if by_zero else "It meets a zero,"
    cause = f"{cause} {zero} and JAX does not let that cancel a NaN or inf."
    return cause, _joined(guard_cure(meeting), cure)


def rests_on_a_convention(cure: str | None) -> bool:
    """Whether the cure picks a number where the formula has none."""
    return any(each in (cure or "") for each in _CONVENTIONS)


def _smooth_form(names: frozenset[str]) -> str:
    found = {"root" if name in _ROOTS else name for name in names}
    return _matching(SINGULAR, frozenset({*found, "any"})) or ""


def is_root(source: Source) -> bool:
    """Whether the line takes a square root or a norm."""
    return bool(source.called & _ROOTS)


def explain_limit(trail: Trail, source: Source, cause: str, missed: Missed, name: str) -> Words:
    """The cause and the cure, where a convention would give the named output a wrong number."""
    instead = f"where cancelling the NaN would give {written(missed.cured)}."
    if missed.by_a_threshold:
        beyond = f"Just beyond the threshold of a fallback, {name} is {written(missed.limit)}"
        return f"{cause} {beyond}, {instead}", SINGULAR["fallback"]
    singular = "The formula is singular here, but the function is not"
    cause = f"{cause} {singular}: {name} tends to {written(missed.limit)} nearby, {instead}"
    feeds = trail.culprit.feeds
    return cause, _smooth_form(source.called.union(*(x.functions for x in feeds)))


def explain_other_fault(cause: str, missed: Missed, name: str) -> str:
    """The cause, where `guard` would end the NaN and show a wrong number."""
    where = "just beyond a threshold" if missed.by_a_threshold else "nearby"
    return (
        f"{cause} Cancelling every NaN would make {name} {written(missed.cured)}, although it is "
        f"{written(missed.limit)} {where}. `find_wrong_gradient` names the line once it is finite."
    )


def explain_mismatch(kind: str, source: Source) -> Words:
    """The cause and the cure of a mismatch. `kind` is a primitive, "rule", "kinks" or "nan"."""
    if kind == "nan":
        return "The gradient is not finite.", "Give the gradient to `jaxops.debug.find_nan`."
    if source.op:
        cause = f"`{source.op}` keeps its convention here, which is not the limit of your function."
        return cause, _smooth_form(frozenset({source.op.rpartition(".")[2]}))
    if kind == "kinks":
        cause = "This operation has a kink, which another undoes. Their derivatives do not match."
        return cause, SINGULAR["any"]
    if kind in ("rule", "custom_linear_solve"):
        cause = f"The custom rule of `{source.function}` does not give its derivative here."
        return cause, "Correct the rule. `jaxops.testing.check_rule` checks it by itself."
    if kind == "shard_map":
        cause = "Autodiff does not give the derivative of this `shard_map`, taken as a whole."
        return cause, "To find the line, examine the function that it maps."
    if kind == "while":
        cause = "This loop stops sooner here than nearby, and autodiff sees only its iterations."
        return cause, "Iterate at least once, or differentiate with `jax.lax.custom_root`."
    if kind in ("select_n", "cond", "convert_element_type"):
        cause = "A branch is taken only at this point, and autodiff gives its derivative."
        return cause, f"{SINGULAR['root']} {SINGULAR['any'].replace('Write', 'Otherwise write')}"
    return f"The formula is singular at `{source.function}`.", _smooth_form(source.called)


def explain_fallback(primitive: str, pole: str, source: Source) -> Words:
    """The cause and the cure, for a threshold or an epsilon that keeps a pole away."""
    if primitive == "while" or source.op:
        return explain_mismatch(primitive, source)
    if primitive == "add":
        cause = "A value is as small as this epsilon, which acts as a threshold."
        return cause, f"{SINGULAR['root']} {SINGULAR['any'].replace('Write', 'Otherwise write')}"
    cause = "A value is under this threshold, and autodiff gives the derivative of the fallback."
    return cause, SINGULAR["log" if pole == "log" else "fallback"]


def _of_logarithm(event: Event, called: frozenset[str]) -> tuple[str, str] | None:
    """The cause and the cure, if the argument of a logarithm only rounded to 0."""
    place = int(event.primitive == "div")
    if event.primitive not in ("div", "log", "log1p") or not called & {"log", "log1p"}:
        return None
    feed, is_log1p = event.feeds[place], event.primitive == "log1p"
    if event.operands[place] != -is_log1p:
        return None
    if feed.primitive == "sub" or is_log1p:
        known = [", ".join(x) for x in itertools.product(*feed.parts)]
        cure = _matching(CANCELLATIONS, frozenset({*known, *feed.functions, "any"}))
        return ("A difference cancelled to 0", cure) if cure and feed.functions else None
    cure = _matching(UNDERFLOWS, feed.functions)
    return ("The argument of the logarithm underflowed to 0", cure) if cure else None


def _is_masking(event: Event) -> bool:
    """Whether a value is multiplied by a zero that no function has computed."""
    if event.place.backward:
        return any(feed.left_out_by == "mask" for feed in event.feeds)
    pairs = zip(event.operands, event.feeds, strict=True)
    return event.primitive == "mul" and any(x == 0 and not feed.functions for x, feed in pairs)


def _explain(trail: Trail, source: Source, backward: bool, by_zero: bool) -> Words:
    event = trail.culprit
    called = source.called if backward else source.called | {event.primitive}
    later = "" if trail.to_nan is None else f" It becomes NaN in {_computation(trail.to_nan)}."
    if event.primitive == "input":
        return f"{_given(event)}.{later}", OTHERS["infinite"] if later else None
    if source.op and event.primitive in ("constant", "div") and np.isnan(event.result):
        cause = f"`{source.op}` gives NaN for input outside its domain"
        return f"{cause}, such as a label or id out of range.", None
    if event.primitive == "constant":
        return f"{_given(event)}, and reaches the output.", None
    if event is not trail.origin:
        cause = f"{_given(trail.origin)}, which becomes NaN here: {_computation(event)}."
        if np.isinf(np.array(event.operands, complex)).all() and trail.origin.result < 0:
            return f"{cause} A whole row is masked.", OTHERS["masked row"]
        return cause, OTHERS["mask" if _is_masking(event) else "infinite"]
    if event.primitive in ("gather", "dynamic_slice"):
        return "An index is out of range, and JAX fills in NaN.", OTHERS["index"]

    if _is_overflow(event):
        wider = OTHERS["float16"] if event.result.dtype == np.float16 else None
        cure = _joined(wider, _matching(OVERFLOWS, called | {event.primitive}))
        return f"An overflow of {event.result.dtype}: {_computation(event)}.{later}", cure

    if not by_zero and (rounded := _of_logarithm(event, called)):
        return f"{rounded[0]}: {_computation(event)}.{later}", rounded[1]

    known = next((name for name in AT_THE_EDGE if name in called), None)
    cure = AT_THE_EDGE.get(known or "")
    if by_zero and known in (None, *UNDER_A_WHERE, "div"):
        cure = _matching(UNDER_A_WHERE, called)
    is_negative = event.primitive == "log" and np.isnan(event.result) and not by_zero
    if is_negative or (cure and f"`{source.op}`" in cure):  # or the line calls it already
        cure = None
    cause = "The result is infinite" if np.isinf(event.result) else "The result is undefined"
    if backward:
        cause = f"The derivative of `{source.function}` is not finite here"
        cure = cure if by_zero else cure or OTHERS["pole"]
    return f"{cause}: {_computation(event)}.{later}", cure
