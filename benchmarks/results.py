"""Looks figures up in the JSON of a run."""

from dataclasses import dataclass
from typing import Any

#: The best of the stock forms below, figure by figure.
BEST = "best stock"
STOCK_FORMS = ("stock", "stock in float32", "other stock", "checkpoint", "dots_saveable")


@dataclass(frozen=True)
class Run:
    record: dict[str, Any]

    @property
    def label(self) -> str:
        """The device, and whether the figures are measured or estimated."""
        if self.target:
            return self.record["device"]
        return f"{'CPU' if self.record['backend'] == 'cpu' else self.record['device']}, measured"

    @property
    def target(self) -> str | None:
        """The accelerator, if the figures are a compiler's estimates."""
        return self.record.get("target")

    @property
    def size(self) -> str:
        """The largest size that was raced."""
        return self.record["races"][-1]["size"]

    @property
    def dtypes(self) -> list[str]:
        """Those that were raced."""
        return list({race["dtype"]: 0 for race in self.record["races"]})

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
        entrant: str = BEST,
        dtype: str = "float32",
        size: str | None = None,
        figure: str = "vjp",
    ) -> float | None:
        """The entrant's figure over that of jaxops, so that above 1 jaxops is ahead."""
        if entrant == BEST:
            each = (self.ratio(case, e, dtype, size, figure) for e in STOCK_FORMS)
            return min((ratio for ratio in each if ratio is not None), default=None)
        size = size or self.size
        theirs, ours = (self.figures(case, e, dtype, size).get(figure) for e in (entrant, "jaxops"))
        return theirs / ours if theirs is not None and ours else None

    def best_stock(self, case: str, dtype: str, figure: str) -> float | None:
        """The least that any stock form has of a figure, at the largest size."""
        found = (self.figures(case, e, dtype, self.size).get(figure) for e in STOCK_FORMS)
        return min((x for x in found if x is not None), default=None)

    def overhead(self, case: str, kind: str, over: str | None = None) -> float | None:
        """Our seconds to "compile" or for an "eager" call, or their multiple of another's."""
        seconds = self.record["overheads"].get(case, {}).get(kind)
        return seconds and seconds["jaxops"] / (seconds[over] if over else 1)
