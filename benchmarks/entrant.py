"""What every entrant of a race is given, and what it offers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.cases import Case


@dataclass(frozen=True)
class Problem:
    """A case at one size, in one dtype."""

    case: Case
    dtype: str
    args: list[Any]
    cotangent: Any
    #: Whether it has the size of a real language model.
    real: bool = False

    @property
    def whole_step(self) -> bool:
        """Whether its first argument is a tree of parameters."""
        return isinstance(self.args[0], tuple)


@dataclass(frozen=True)
class Entrant:
    #: For "forward" (the value alone) and "vjp", a call. Only JAX's results may still be under way.
    calls: dict[str, Callable[[], Any]]
    #: The value and the gradients as arrays, or `None` if the entrant only moves bytes.
    results: Callable[[], Any] | None
    #: Figures that need no race, such as bytes of memory.
    facts: dict[str, float] = field(default_factory=dict)
    #: Whether its threads keep spinning after a call, and would slow the next entrant.
    spins: bool = False
