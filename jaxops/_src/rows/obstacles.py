"""Why a row cannot be computed by itself."""

from enum import Enum

from jaxops._src.jaxprs.lines import line_of
from jaxops._src.rows.graph import Equation, Variable


class Reason(Enum):
    """Each completes a sentence whose subject is an equation."""

    MIXES = "combines or moves the rows"
    UNKNOWN = "cannot be seen into, and may mix the rows"
    NOISE = "draws other noise in chunks, unless its key is of JAX's default kind"
    RULE_MIXES = "has a custom derivative that mixes the rows"
    RULE_FAILS = "has a custom derivative that cannot be traced"
    NOT_LINEAR = "has a backward rule that is not linear, and would see its cotangent in shares"
    EFFECT = "has an effect, which must happen just once"
    PLACES = "places it on the devices"
    NO_GAIN = "would take no less memory in chunks, by the estimate"
    MAY_BE_SPLIT = "may be split over the mesh already, which only a sharding constraint would show"
    REPEATS = "would run again for each later sum over the rows, as between batch norms"


class Obstacle(Exception):
    """An equation has no row program. Whoever knows the equation fills it in."""

    def __init__(
        self,
        reason: Reason = Reason.MIXES,
        equation: Equation | None = None,
        needs: Variable | None = None,
    ) -> None:
        self.reason, self.equation = reason, equation
        self.needs = needs
        """The array that the equation needs whole, if that is all that is in the way."""

    def at(self, equation: Equation | None) -> "Obstacle":
        """The same obstacle, at this equation unless it has one already."""
        return self if self.equation else Obstacle(self.reason, equation, self.needs)

    @property
    def name(self) -> str:
        """That of the equation's primitive."""
        return self.equation.name if self.equation else "return"

    @property
    def line(self) -> str:
        """The user's line behind the equation, as " at file:line", or nothing."""
        return line_of(self.equation.path if self.equation else ())

    def __str__(self) -> str:
        return f"`{self.name}`{self.line} {self.reason.value}"
