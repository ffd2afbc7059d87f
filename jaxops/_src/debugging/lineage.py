"""A little of how each array was made, which tells apart the causes of one and the same NaN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._src.debugging.places import Place
from jaxops._src.jaxprs.primitives import MOVES

_FUNCTIONS = {"cos", "erf", "erfc", "exp", "log", "logistic", "sin", "sqrt", "tanh"}


class Lineage(NamedTuple):
    """The last primitives on the way to an array. It is empty for an input or a constant."""

    primitive: str = ""
    """The last primitive that did more than move entries."""
    parts: tuple[frozenset[str], ...] = ()
    """The `functions` of each of its operands."""
    left_out_by: str = ""
    """For a cotangent with zeros from a "where", a "mask" or an "index", which of them."""

    @property
    def functions(self) -> frozenset[str]:
        """The last elementary functions on the way to the array."""
        if self.primitive in _FUNCTIONS:
            return frozenset({"erf" if self.primitive == "erfc" else self.primitive})
        if self.primitive == "div" and all("exp" in part for part in self.parts):
            return frozenset({"softmax"})
        found = frozenset[str]().union(*self.parts)
        is_layer = self.primitive in ("conv_general_dilated", "dot_general")
        return found & {"exp"} if is_layer else found


def _left_out_by(place: Place, operands: Sequence[Any]) -> str:
    name, caller = place.eqn.primitive.name, place.outer and place.outer.eqn
    if name == "select_n" and caller and caller.params.get("name") == "_where":
        return "where"
    if earlier := max((x.lineage.left_out_by for x in operands), default=""):
        return earlier
    if name == "mul":
        given = (np.asarray(x.array) for x in operands if not x.lineage.functions)
        return "mask" * any(x.any() and not x.all() and ((x == 0) | (x == 1)).all() for x in given)
    return "index" * (name in ("dynamic_update_slice", "pad", "scatter-add"))


def lineage(place: Place, operands: Sequence[Any], y: Any) -> Lineage:
    """The lineage of a result of the equation in this place, whose operands are `Blamed`."""
    name, cause = place.eqn.primitive.name, _left_out_by(place, operands) if place.backward else ""
    cause = "" if cause and np.all(y) else cause
    if name in MOVES and operands and name != "concatenate":
        return operands[0].lineage._replace(left_out_by=cause)
    if any(each.eqn.params.get("name") == "ndtr" for each in place.outwards()):
        name = "erf"  # newer versions of JAX compute `ndtr` without that primitive
    return Lineage(name, tuple(x.lineage.functions for x in operands[name == "select_n" :]), cause)
