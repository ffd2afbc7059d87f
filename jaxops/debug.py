"""Finds the line of your code that makes a NaN."""

import inspect
import linecache
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxops._src.core import arguments as check
from jaxops._src.debugging.causes import OTHERS, explain, explain_meeting
from jaxops._src.debugging.cotangents import under_guard
from jaxops._src.debugging.interpreter import Interpreter, given
from jaxops._src.debugging.places import Place, source_of
from jaxops._src.debugging.trails import Trail, Value, bad_entries

__all__ = ["Finding", "find_nan"]


@dataclass(frozen=True, repr=False)
class Finding:
    """Where a NaN or inf in the output began. Print it to read the cause and the cure."""

    filename: str
    """The file of your code."""
    line: int
    """The line in it. For the backward pass, it is the forward line that was differentiated."""
    primitive: str
    """The JAX primitive that made it; or `"input"`, `"constant"` or `"compilation"`."""
    backward: bool
    """Whether it belongs to the backward pass: it spoils a gradient, and no value."""
    iterations: tuple[int, ...]
    """The iteration of each loop around the line, outermost first; in a `scan`, the row."""
    operands: tuple[Any, ...]
    """The primitive's operands at its first bad entry. Of a sum or product, each one's largest."""
    index: tuple[int, ...]
    """That entry's place in the primitive's result."""
    cause: str
    """What happened, in words."""
    cure: str | None
    """The op or the idiom that avoids it, if one is known."""

    @property
    def iteration(self) -> int | None:
        """The iteration of the innermost loop, or `None` outside loops."""
        return self.iterations[-1] if self.iterations else None

    def __repr__(self) -> str:
        """The report."""
        loops = "".join(f", iteration {i}" for i in self.iterations)
        which = "backward" if self.backward else "forward"
        code = linecache.getline(self.filename, self.line).strip()
        lines = [f"{self.filename}:{self.line}, in the {which} pass{loops}", code and f"    {code}"]
        return "\n".join(filter(None, [*lines, self.cause, self.cure and f"Cure: {self.cure}"]))


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"  # a batch may carry names and dates
    return isinstance(leaf, jax.Array | float | complex)


def _is_setting(path: Any, leaf: Any) -> bool:
    """Whether the leaf is a number, such as a dropout rate, on which a module may branch."""
    is_attribute = isinstance(path[-1], jax.tree_util.GetAttrKey)
    return is_attribute and type(leaf) is float and math.isfinite(leaf)


def _name(path: Any) -> str:
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])


def _updates(before: dict[Any, Any], args: Any) -> list[Any]:
    """What a call has written into its arguments, given their leaves before it, by path."""
    found = []
    for path, new in jax.tree.leaves_with_path(args):
        if _is_data(new) and new is not (old := before.get(path)):
            # `nnx.jit` writes every variable back, a stored mask of -inf too.
            alike = getattr(old, "shape", None) == jnp.shape(new)
            found.append(jnp.where(new == old, jnp.zeros_like(new), new) if alike else new)
    return found


def _cured_by_guard(
    interpreter: Interpreter, outputs: list[Value], guarded: Callable[[], list[Any]]
) -> dict[Trail, bool]:
    """For each trail that reaches an output, whether `guard` ends it."""
    found = {
        trail: trail.origin in interpreter.meetings
        and not interpreter.spoils_a_value(trail.culprit)
        for y in outputs
        for trail in y.blame
    }
    for y, cured in zip(outputs, guarded(), strict=True) if any(found.values()) else ():
        left = bad_entries(cured)
        for trail, mask in y.blame.items():
            found[trail] = found[trail] and (left is None or not (mask & left).any())
    return found


def find_nan(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Finding | None:
    """Finds what makes an output of `fun(*args, **kwargs)` NaN or infinite, or returns `None`.

    It runs `fun` one primitive at a time, through `jit`, `grad`, `vmap`, loops, branches,
    `checkpoint` and custom rules, and follows each bad entry. Only one that reaches an output is
    blamed; of several, the earliest, and one in the value before one in the gradient. A NaN that
    comes from an overflow is blamed on the overflow. An input that reaches an output unchanged,
    such as the inf in a scheduler's state, is blamed only if nothing else is.

    It offers `guard` as the cure only if that would remove the NaN.

    Args:
        fun: A function that `jax.jit` could trace, and that uses no `jax.Ref`. Pass its model and
            data as arguments.
        *args: Pytrees, Flax and Equinox models among them. Arrays and floats are traced; other
            leaves, and a model's float attributes, are static. What `fun` updates in place, as an
            NNX step does its model, counts as an output. Nothing of yours is donated or changed.
        **kwargs: More arguments for `fun`, which are treated in the same way.

    See also:
        `guard`

    Examples:
        >>> finding = jaxops.debug.find_nan(jax.grad(jnp.linalg.norm), jnp.zeros(2))
        >>> print(finding.backward, "jaxops.l2_norm" in finding.cure)
        True True
    """
    check.function("find_nan", "fun", fun)
    leaves, structure = jax.tree.flatten_with_path((args, kwargs))
    data = {i: x for i, (path, x) in enumerate(leaves) if _is_data(x) and not _is_setting(path, x)}
    if any(isinstance(x, jax.core.Tracer) for x in data.values()):
        raise TypeError(
            "find_nan: `args` must be concrete; call it outside `jit`, `grad` and `vmap`"
        )

    def flat(data: dict[int, Any]) -> list[Any]:
        call = jax.tree.unflatten(structure, [data.get(i, x) for i, (_, x) in enumerate(leaves)])
        before = dict(jax.tree.leaves_with_path(call))
        results = jax.tree.leaves(fun(*call[0], **call[1]))
        return [*filter(_is_data, results), *_updates(before, call)]

    caller = inspect.stack(0)[1]
    here, interpreter = (caller.filename, caller.lineno), Interpreter()
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        program = jax.make_jaxpr(flat)(data)
        names = (_name(leaves[i][0]) for i in data)
        arrays = list(map(jnp.asarray, data.values()))
        inputs = [given(x, Place(), "input", name) for x, name in zip(arrays, names, strict=True)]
        outputs = interpreter.outputs(program, inputs)
        if not any(y.blame for y in outputs):
            if all(bad_entries(y) is None for y in jax.jit(jaxpr_as_fun(program))(*arrays)):
                return None
            cause = "Each step by itself is finite, but not the program that `jax.jit` compiles."
            return Finding(*here, "compilation", False, (), (), (), cause, OTHERS["fused"])
        first = sum(
            path[:2] == leaves[min(data)][0][:2] for path, _ in map(leaves.__getitem__, data)
        )
        trails = _cured_by_guard(interpreter, outputs, partial(under_guard, program, arrays, first))

    def rank(trail: Trail) -> Any:
        backward = interpreter.is_backward(trail.culprit) or trails[trail]
        return trail.unchanged, backward, trail.culprit.serial, trails[trail], not trail.is_nan

    trail = min(trails, key=rank)
    event, is_cured = trail.culprit, trails[trail]
    if is_cured and event.primitive in ("input", "constant"):
        event = interpreter.meetings[trail.origin]
        source, backward = source_of(event.place, here), True
        words = explain_meeting(trail.origin, event)
    else:
        source, backward = source_of(event.place, here), interpreter.is_backward(event)
        meeting = interpreter.meetings[trail.origin] if is_cured else None
        words = explain(trail, source, backward=backward, meeting=meeting)
    place = source.filename, source.line, event.primitive, backward, source.iterations
    return Finding(*place, event.operands, event.index, *words)
