"""Notes that our ops leave in a jaxpr for the transforms, which cannot see an op's Python code.

A note is the name of an equation like that of `checkpoint_name`, which returns its operand, and
passes through every transform of JAX. JAX prints the name, so a note is a string.
"""

from collections.abc import Callable
from typing import Any, Self

from jax import Array
from jax.extend.core import JaxprEqn, primitives


class Note(str):
    """The name of an equation that jaxops made."""


#: Stands in the jaxpr of each of our ops' custom rules, which are linear by the contract.
OWN_RULE = Note("jaxops.own_rule")
#: Marks an operand that a rule holds constant on purpose, such as a teacher.
HELD = Note("jaxops.held")


class UserRule(Note):
    """Stands in the jaxpr of an op from `rules.define`, whose backward rule may not be linear."""

    backward: Callable[[], tuple[Any, int]]
    """Traces the user's own function. It gives the jaxpr, whose first so many inputs are `g`."""


class Shortcut(Note):
    """Marks the index of a branch that an op chose for speed, after it looked at all rows."""

    general: int
    """The index of the branch that is right for any input."""

    def __new__(cls, general: int) -> Self:
        note = super().__new__(cls, f"jaxops.shortcut_or_{general}")
        note.general = general
        return note


class FusedLoss(Note):
    """Opens the jaxpr of a fused loss, which keeps its own memory small."""

    FUNCTION = "jaxops_fused_loss"
    """The name of the `jit` that holds that jaxpr."""

    plain: Callable[..., Any] | None = None
    """The same function of the same flat arguments, from all logits and without a loop."""
    shapes: list[tuple[Any, ...]]
    """Those of the arguments and the results. A transform may have changed the jaxpr since."""


def marked(note: Note, x: Array | bool = False) -> Array:
    """`x`, from an equation that carries the note."""
    return primitives.name_p.bind(x, name=note)


def note_of(eqn: JaxprEqn) -> Note | None:
    """The note that an equation carries, if it has one."""
    name = eqn.params.get("name")
    return name if isinstance(name, Note) else None
