"""What a finished program would give if its loss had been under `guard`.

A jaxpr does not say which inputs were differentiated, or where a backward pass begins, so this
infers both.
"""

from collections import Counter
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging.calls import Call
from jaxops._src.debugging.places import begins_backward
from jaxops._src.programs.guard.interpreter import Interpreter, Mode, Tracked
from jaxops._src.programs.guard.kinds import Analysis, Kind


def _with_cotangents(eqn: Any, kinds: list[Kind]) -> list[Kind]:
    """A backward pass begins with the 1 of `jax.grad`, or with an array that the caller gave."""
    if max(kinds, default=Kind.FIXED) >= Kind.DERIVATIVE or not begins_backward(eqn):
        return kinds
    if eqn.primitive.name == "guard":  # which knows its own
        return kinds

    def is_given(v: Any, kind: Kind) -> bool:
        is_plausible = not isinstance(v, Literal) or bool(np.all(v.val == 1))
        return kind == Kind.FIXED and is_inexact(v.aval) and is_plausible

    pairs = zip(eqn.invars, kinds, strict=True)
    return [Kind.DERIVATIVE if is_given(v, kind) else kind for v, kind in pairs]


def moving_inputs(call: Call) -> list[int]:
    """An input moves if it is in the first argument, or an output is left that has its shape."""
    left, found = Counter(aval.shape for aval in call.program.out_avals), []
    for i, aval in enumerate(call.program.in_avals):
        if is_inexact(aval) and (i < call.first or left[aval.shape] > 0):
            left[aval.shape] -= 1
            found.append(i)
    return found


def under_guard(call: Call) -> list[Any]:
    """The program's outputs."""
    interpreter = Interpreter(Analysis(call.program, _with_cotangents), Mode.REVERSE)
    moving = moving_inputs(call)

    def run(*arrays: Any) -> list[Any]:
        kinds = (Kind.MOVING if i in moving else Kind.FIXED for i in range(len(arrays)))
        return [y.value for y in interpreter.run(call.program, list(map(Tracked, arrays, kinds)))]

    return jax.jit(run)(*call.arrays)
