"""What a finished program would give if its loss had been under `guard`.

A jaxpr does not say which inputs were differentiated, or where a backward pass begins, so this
infers both.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxops._src.core.dtypes import is_inexact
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


def _input_kinds(program: Any, first: int) -> list[Kind]:
    """An input moves if it is among the first ones, or an output is left that has its shape."""
    left, kinds = Counter(aval.shape for aval in program.out_avals), []
    for i, aval in enumerate(program.in_avals):
        moves = is_inexact(aval) and (i < first or left[aval.shape] > 0)
        left[aval.shape] -= moves
        kinds.append(Kind.MOVING if moves else Kind.FIXED)
    return kinds


def under_guard(program: Any, arrays: Sequence[Any], first: int) -> list[Any]:
    """The program's outputs. The `first` so many arrays are those of the first argument."""
    interpreter = Interpreter(Analysis(program, _with_cotangents), Mode.REVERSE)

    def run(*arrays: Any) -> list[Any]:
        inputs = list(map(Tracked, arrays, _input_kinds(program, first)))
        return [y.value for y in interpreter.run(program, inputs)]

    return jax.jit(run)(*arrays)
