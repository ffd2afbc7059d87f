"""What a search returns."""

import linecache
import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Finding:
    """Where a NaN, an inf or a wrong derivative began. Print it to read the cause and the cure."""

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
    autodiff: float | None = None
    """From `find_wrong_gradient`, a derivative as autodiff gives it. The cause says which one."""
    differences: float | None = None
    """The same derivative from differences, beyond a threshold or in float64; or else `None`."""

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


Finding.__module__ = "jaxops.debug"


def rounded(given: float, true: float, error: float) -> tuple[float, float]:
    """Two numbers to four digits, or to more if they agree in those. `true` has this error."""
    size = max((abs(x) for x in (given, true) if math.isfinite(x)), default=0.0) or 1.0
    gap = abs(true - given) if math.isfinite(given) and true != given else size
    digits = 3 - math.floor(math.log10(min(size, 50 * gap)))

    def cut(x: float, error: float) -> float:
        if not math.isfinite(x):
            return float(x)
        is_noise = abs(x) <= 100 * error + 1e-14 * size
        places = digits if is_noise else max(digits, 3 - math.floor(math.log10(abs(x))))
        places = min(places, -math.ceil(math.log10(2 * error))) if error else places
        return round(float(x), places) + 0.0  # which turns -0 into 0

    return cut(given, 0), cut(true, error)


def written(x: complex) -> str:
    """A number that is rounded already."""
    return f"{x:.12g}".replace("nan", "NaN")
