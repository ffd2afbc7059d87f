"""Looks figures up in the JSON of a run."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Run:
    record: dict[str, Any]

    @property
    def label(self) -> str:
        return f"JAX {self.record['versions']['jax']}"

    def cases(self, *groups: str) -> list[str]:
        """The cases that were raced, in order; only those of `groups`, if any are given."""
        races = self.record["races"]
        return list({r["case"]: 0 for r in races if r["group"] in groups or not groups})

    def figures(self, case: str, entrant: str, dtype: str, size: str) -> dict[str, Any]:
        """What was measured of one entrant; nothing if it did not take part."""
        for race in self.record["races"]:
            if (race["case"], race["dtype"], race["size"]) == (case, dtype, size):
                return race["entrants"].get(entrant, {})
        return {}

    def ratio(
        self,
        case: str,
        entrant: str = "stock",
        dtype: str = "float32",
        size: str = "16M",
        figure: str = "vjp",
    ) -> float | None:
        """The entrant's figure over that of jaxops, so that above 1 jaxops is ahead."""
        theirs, ours = (self.figures(case, e, dtype, size).get(figure) for e in (entrant, "jaxops"))
        return theirs / ours if theirs is not None and ours else None

    def overhead(self, case: str, kind: str, over: str | None = None) -> float | None:
        """Our seconds to "compile" or for an "eager" call, or their multiple of another's."""
        seconds = self.record["overheads"].get(case, {}).get(kind)
        return seconds and seconds["jaxops"] / (seconds[over] if over else 1)
